"""Each service as a process of its own, which shares nothing with the others but the NATS server."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.cli import REPOSITORY
from tests.support.pipelines import is_alive, verdicts
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SERVICES = ("compiler", "scheduler", "executor", "retry")


@pytest.fixture
def serve(cli, nats):
    """Starts `refloat serve` for each name, and returns the commands by name once they are ready."""

    def serve(*names):
        started = {name: cli.start("serve", name, REFLOAT_NATS_URL=nats.url) for name in names}
        return {name: service.ready() for name, service in started.items()}

    return serve


def test_a_program_that_uses_only_nats_py(serve, nats):
    services = serve(*SERVICES)
    program = REPOSITORY / "examples/raw_events.py"
    assert "refloat" not in [
        line.split()[1]
        for line in program.read_text().splitlines()
        if line.startswith(("import ", "from "))
    ]
    done = subprocess.run(
        [sys.executable, program, nats.url], capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr
    received = [json.loads(line) for line in done.stdout.splitlines()]
    events = [each for each in received if "seq" in each]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert (events[0]["type"], events[-1]["type"]) == ("RunSubmitted", "RunSucceeded")
    assert events[-1]["outputs"] == {"square": 9}
    replies = [(each["type"], each.get("code")) for each in received if "seq" not in each]
    assert replies == [
        ("CommandAccepted", None),
        ("CommandRefused", "conflict"),
        ("CommandRefused", "not_retryable"),
    ]
    for service in services.values():
        service.signal(signal.SIGTERM).finish()


async def test_a_waiting_retry_survives_the_retry_service_and_the_server(serve, runner, nats):
    retry = serve(*SERVICES)["retry"]
    run_id = await runner.submit("""
        tasks:
          flaky: {script: test "$REFLOAT_ATTEMPT" = 2, retry: {limit: 1, backoff: 5}}
        """)
    verdict = await runner.until(run_id, "FailureJudged")
    retry.kill()
    nats.kill()
    nats.start()
    serve("retry")
    run = await runner.wait(run_id)
    first, second = run.node("flaky").attempts
    assert run.state == "succeeded"
    assert (verdict.retry_at - first.finished_at).total_seconds() >= 5
    assert second.started_at >= verdict.retry_at


async def test_a_running_task_outlives_the_server_and_the_scheduler(serve, runner, nats, tmp_path):
    scheduler = serve(*SERVICES)["scheduler"]
    run_id = await runner.submit("tasks: {a: {script: 'HOLD'}, b: {command: ['true'], after: [a]}}")
    await runner.held()
    scheduler.kill()
    nats.kill()
    (tmp_path / "gate").touch()
    nats.start()
    serve("scheduler")
    run = await runner.wait(run_id)
    assert [verdicts(node) for node in run.nodes] == [[None], [None]]


async def test_a_killed_executor_costs_a_system_retry_and_leaves_no_process(
    serve, runner, tmp_path
):
    executor = serve(*SERVICES)["executor"]
    run_id = await runner.submit("tasks: {a: {script: 'HOLD'}}")
    await runner.until(run_id, "NodeStarted")
    await runner.held()
    executor.kill()
    serve("executor")
    first, _ = await runner.held(2)
    assert not is_alive(first)
    (tmp_path / "gate").touch()
    run = await runner.wait(run_id)
    assert verdicts(run.node("a")) == [("system", "executor-lost"), None]


def test_a_service_that_cannot_start_exits_and_says_why(cli, nats):
    refused = cli("serve", "executor", "--backend", "kubernetes", code=2, REFLOAT_NATS_URL=nats.url)
    assert "KUBECONFIG" in refused.err


async def test_services_exit_when_the_server_no_longer_takes_their_token(serve, runner, nats):
    services = serve(*SERVICES)
    await runner.submit("tasks: {a: {script: 'HOLD'}}")
    (pid,) = await runner.held()
    nats.reload('authorization { token: "another" }')
    for service in services.values():
        assert "authorization failed. Check REFLOAT_NATS_TOKEN" in service.finish(3).err
    assert not is_alive(pid)


async def test_watch_says_when_the_server_no_longer_takes_its_token(serve, runner, nats, cli):
    serve(*SERVICES)
    run_id = await runner.submit("tasks: {a: {script: 'HOLD'}}")
    watch = cli.start("watch", run_id, REFLOAT_NATS_URL=nats.url)
    wait_until(lambda: "a started" in watch.out)
    nats.reload('authorization { token: "another" }')
    assert "Check REFLOAT_NATS_TOKEN" in watch.finish(3).err
    assert nats.token not in watch.err

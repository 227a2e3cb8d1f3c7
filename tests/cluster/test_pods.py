"""Tasks as pods on a real cluster."""

import hashlib
import signal

import aiohttp
import pytest

from tests.support.cli import REPOSITORY
from tests.support.pipelines import verdicts, write
from tests.support.waiting import wait_until

pytestmark = pytest.mark.cluster

HELD = """
defaults: {image: "python:3.11"}
tasks:
  held:
    script: |
      trap 'echo told to stop; exit 1' TERM
      echo holding
      until [ -e /tmp/gate ] || [ "$REFLOAT_ATTEMPT" = 2 ]; do sleep 0.1; done
      echo 7 > "$REFLOAT_OUTPUTS/n"
    outputs: {n: int}
"""


def test_the_wheel_runs_an_example_through_kubernetes_aio(cli, installed):
    assert list(installed.parents[1].glob("lib/*/site-packages/kubernetes/aio"))
    cli.program = installed
    run = cli("run", REPOSITORY / "examples/flaky.yaml", "--id", "r", "--json").json
    assert (run["backend"], run["outputs"]) == ("kubernetes", {"slope": 3.0})
    assert cli("logs", "r", "report").out == "The slope is 3.0\n"


async def test_text_files_and_secrets_reach_pods_unchanged(refloat, cluster, tmp_path):
    await cluster.do("create", "secret", "generic", "db", "--from-literal=dsn=hunter2")
    run = await refloat.run("""
        defaults: {image: "python:3.11"}
        tasks:
          text:
            env: {A: $(B) $$, B: {secret: db, key: dsn}}
            command: [sh, -c, 'printf "%s|" "$0" "$A" "$B"', "$(B) $$ $"]
          make:
            script: |
              #!/usr/bin/env python3
              import os, random
              os.chdir(os.environ["REFLOAT_OUTPUTS"])
              os.makedirs("tree/empty")
              open("tree/" + "é" * 100, "wb").write(random.Random(1).randbytes(30_000_000))
              os.symlink("é" * 100, "tree/link")
            outputs: {tree: path}
          read:
            command: [sh, -c, 'cd "$0"; ls -d empty; sha256sum link', "${{ tasks.make.outputs.tree }}"]
        """)
    assert run.state == "succeeded", run.cause
    assert await refloat.log(run, "text") == "$(B) $$ $|$(B) $$|***|"
    tree = await refloat.client.download(run.run_id, "make", "tree", tmp_path / "tree")
    data = (tree / ("é" * 100)).read_bytes()
    assert len(data) == 30_000_000
    assert await refloat.log(run, "read") == f"empty\n{hashlib.sha256(data).hexdigest()}  link\n"


async def test_failures_get_their_verdicts(refloat, cluster):
    run = await refloat.run("""
        defaults: {image: "python:3.11"}
        tasks:
          exits: {script: echo last words; exit 3, retry: {limit: 1, backoff: 0}}
          no-program: {command: [no-such-program], retry: 50}
          slow: {command: [sleep, 600], timeout: 1}
          silent: {command: ["true"], outputs: {n: int}}
          size: {script: echo 4GB > "$REFLOAT_OUTPUTS/m", outputs: {m: str}}
          sized: {command: ["true"], resources: {memory: "${{ tasks.size.outputs.m }}"}, retry: 50}
        """)
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "exits": [("user", "exit-code")] * 2,
        "no-program": [("fatal", "program-missing")],
        "slow": [("user", "timeout")],
        "silent": [("user", "bad-output")],
        "size": [None],
        "sized": [("fatal", "invalid-spec")],
    }
    assert run.node("exits").attempts[0].facts.log_tail == "last words"
    await cluster.wait_until_empty()


@pytest.mark.own_pod
async def test_cancel_removes_running_and_waiting_pods_and_keeps_their_logs(refloat, cluster):
    run_id = await refloat.submit(HELD + "  huge: {command: ['true'], resources: {cpu: 9000}}")
    await refloat.until(run_id, "NodeStarted")
    await refloat.until(run_id, "FailureJudged", verdict="wait", rule="unschedulable")
    await refloat.client.cancel(run_id)
    run = await refloat.wait(run_id)
    assert (run.state, await cluster.pods()) == ("cancelled", [])
    assert await refloat.log(run, "held") == "holding\ntold to stop\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_a_pod_is_adopted_when_its_executor_ends(start, runner, cluster, cli, nats, number):
    await start("compiler", "scheduler", "retry")
    executor = cli.start("serve", "executor", REFLOAT_NATS_URL=nats.url)
    run_id = await runner.submit(HELD)
    await runner.until(run_id, "NodeStarted")
    executor.signal(number).process.wait()
    await cluster.do("exec", await cluster.pod_of("held"), "--", "touch", "/tmp/gate")
    await start("executor")
    run = await runner.wait(run_id)
    assert (verdicts(run.node("held")), run.node("held").outputs) == ([None], {"n": 7})
    assert await runner.log(run, "held") == "holding\n"


def test_ctrl_c_on_an_embedded_run_removes_its_pods(cli, cluster, tmp_path):
    running = cli.start("run", write(tmp_path, HELD), "--id", "r")
    wait_until(lambda: "held started" in running.out)
    running.signal(signal.SIGINT).finish(130)
    assert cluster.get("pods") == []
    # The run remembers its back end.
    assert cli("retry", "r", "--json", REFLOAT_BACKEND="process").json["state"] == "succeeded"


@pytest.mark.own_pod
async def test_the_gateway_shows_a_manifest_and_checks_against_the_cluster(refloat, start):
    gateway = await start("gateway")
    source = "tasks: {t: {image: 'python:3.11', command: [echo, shown]}}"
    run = await refloat.run(source)
    headers = {"Authorization": f"Bearer {gateway.token}"}
    async with aiohttp.ClientSession(f"{gateway.url}/api/v1/", headers=headers) as http:
        pod = await (await http.get(f"runs/{run.run_id}/manifest?node=t")).json()
        odd = source.replace("command", "pod: {dnsPolicy: Odd}, command")
        checked = await (await http.post("check", json={"source": odd, "cluster": True})).json()
    assert pod["spec"]["containers"][0]["command"] == ["echo", "shown"]
    assert "dnsPolicy" in checked["problems"][0]["message"]

"""What an operator sees of a service: its probes, metrics and logs, and how it drains."""

import asyncio
import json
import signal
from contextlib import suppress

import aiohttp
import pytest

from tests.support.nats import free_port
from tests.support.pipelines import verdicts
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


async def fetch(port, path):
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as reply:
            return reply.status, await reply.text()
    return None, ""


async def answers(port, path, status):
    """Waits until a path answers with this HTTP status."""

    async def check():
        return (await fetch(port, path))[0] == status

    await eventually(check)


async def test_a_service_is_live_at_once_and_ready_when_it_reaches_the_bus(cli, nats, port):
    nats.kill()
    cli.start("up", REFLOAT_NATS_URL=nats.url, REFLOAT_HEALTH_PORT=str(port))
    await answers(port, "/healthz", 200)
    assert (await fetch(port, "/readyz"))[0] == 503
    nats.start()
    await answers(port, "/readyz", 200)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
async def up(cli, nats, port):
    """A `refloat up` that is ready, and serves its probes and metrics on `port`."""
    up = cli.start("up", REFLOAT_NATS_URL=nats.url, REFLOAT_HEALTH_PORT=str(port))
    await answers(port, "/readyz", 200)
    return up


async def test_a_failed_run_is_counted_in_the_metrics(up, port, runner):
    await runner.run("tasks: {bad: {command: ['false']}}", run_id="first")
    metrics = (await fetch(port, "/metrics"))[1]
    for line in (
        'refloat_verdicts_total{rule="exit-code",verdict="user"} 1.0',
        'refloat_dispatch_seconds_count{backend="process"} 1.0',
        'refloat_queue_lag_seconds_count{queue="compiler"} 1.0',
        'refloat_queue_messages{queue="process",state="waiting"} 0.0',
        'refloat_runs_ended_total{state="failed"} 1.0',
    ):
        assert line in metrics


async def test_on_sigterm_a_service_is_unready_and_lets_its_attempts_finish(up, port, runner):
    run_id = await runner.submit("tasks: {slow: {script: 'HOLD'}}")
    await runner.held()
    up.signal(signal.SIGTERM)
    await eventually(lambda: "draining" in up.err)
    assert (await fetch(port, "/readyz"))[0] == 503
    (runner.folder / "gate").touch()
    await asyncio.to_thread(up.finish)
    assert verdicts((await runner.client.get(run_id)).node("slow")) == [None]


async def test_each_log_line_is_json_and_names_its_run_and_node(up, runner):
    await runner.run("tasks: {bad: {command: ['false']}}", run_id="first")
    await asyncio.to_thread(up.signal(signal.SIGTERM).finish)
    logged = {
        (line["event"], line.get("run"), line.get("node"))
        for line in map(json.loads, up.err.splitlines())
    }
    assert {
        ("attempt ended", "first", "bad"),
        ("verdict", "first", "bad"),
        ("run ended", "first", None),
    } <= logged

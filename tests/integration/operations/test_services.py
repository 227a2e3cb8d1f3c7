"""A service as an operator sees it, and what the commands say when one is missing."""

import asyncio
import json
import shutil
import signal
from contextlib import suppress

import aiohttp
import pytest

from refloat import Refused
from refloat_scheduler import core
from tests.support.nats import free_port
from tests.support.pipelines import lines, verdicts, write
from tests.support.waiting import eventually


async def fetch(port, path):
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as reply:
            return reply.status, await reply.text()
    return None, ""


async def answers(port, path, status):
    async def check():
        return (await fetch(port, path))[0] == status

    await eventually(check)


async def test_health_metrics_logs_and_draining(cli, nats, runner):
    port = free_port()
    nats.kill()
    up = cli.start("up", REFLOAT_NATS_URL=nats.url, REFLOAT_HEALTH_PORT=str(port))
    await answers(port, "/healthz", 200)
    assert (await fetch(port, "/readyz"))[0] == 503
    nats.start()
    await answers(port, "/readyz", 200)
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

    run_id = await runner.submit("tasks: {slow: {script: 'HOLD'}}")
    await runner.held()
    up.signal(signal.SIGTERM)
    await eventually(lambda: "draining" in up.err)
    assert (await fetch(port, "/readyz"))[0] == 503
    (runner.folder / "gate").touch()
    await asyncio.to_thread(up.finish)
    assert verdicts((await runner.client.get(run_id)).node("slow")) == [None]
    logged = {
        (line["event"], line.get("run"), line.get("node"))
        for line in map(json.loads, up.err.splitlines())
    }
    assert {
        ("attempt ended", "first", "bad"),
        ("verdict", "first", "bad"),
        ("run ended", "first", None),
    } <= logged


async def test_doctor_and_run_name_what_is_missing(cli, nats, start, runner):
    await start("scheduler", "compiler", "retry")
    await runner.client._bus.js.publish("refloat.commands.RunSubmitted", b"not json")
    following = cli.start(
        "run", write(cli.folder, "tasks: {t: {command: ['true']}}"), REFLOAT_NATS_URL=nats.url
    )
    doctor = await asyncio.to_thread(cli, "doctor", code=1, REFLOAT_NATS_URL=nats.url)
    assert [line.split()[1] for line in doctor.out.splitlines() if line.startswith("FAULT")] == [
        "tuner",
        "executor",
    ]
    assert "refloat.commands.RunSubmitted: not JSON" in doctor.out
    await eventually(lambda: "no executor of the process back end is running" in following.out)
    await start("executor", "tuner")
    await asyncio.to_thread(following.finish)
    report = (await asyncio.to_thread(cli, "doctor", "--json", REFLOAT_NATS_URL=nats.url)).json
    assert (report["ok"], report["findings"][-1]["part"], len(report["dead_letters"])) == (
        True,
        "sandbox",
        1,
    )


async def test_a_command_that_the_scheduler_fails_on_is_refused_and_blocks_nothing(
    refloat, monkeypatch
):
    run_id = await refloat.submit("tasks: {t: {script: 'HOLD'}}")
    decide = core.decide
    monkeypatch.setattr(
        core, "decide", lambda run, m: 1 / 0 if m.type == "RunCancelRequested" else decide(run, m)
    )
    with pytest.raises(Refused, match="ZeroDivisionError"):
        await refloat.client.cancel(run_id)
    (refloat.folder / "gate").touch()
    assert (await refloat.wait(run_id)).state == "succeeded"


async def test_a_backup_is_restored_and_its_runs_go_on(start, runner, nats, tmp_path):
    """The steps of docs/operations.md."""
    await start()
    run_id = await runner.submit("""
        tasks:
          make: {script: 'echo x >> "$SCRATCH/made"; echo data > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
          use: {script: 'HOLD; cat "$DATA"', env: {DATA: "${{ tasks.make.outputs.data }}"}}
    """)
    await runner.held()
    await start.stop()
    nats.process.terminate()
    nats.process.wait()
    folders = (nats.folder / "jetstream", tmp_path / "home/store")
    for folder in folders:
        shutil.make_archive(tmp_path / folder.name, "tar", folder)
    shutil.rmtree(nats.folder)
    shutil.rmtree(tmp_path / "home")
    for folder in folders:
        shutil.unpack_archive(tmp_path / f"{folder.name}.tar", folder, filter="data")
    nats.start()
    (tmp_path / "gate").touch()
    await start()
    run = await runner.wait(run_id)
    assert (await runner.log(run, "use"), lines(tmp_path / "made")) == ("data\n", ["x"])


@pytest.mark.slow
def test_delete_and_doctor_with_no_server(cli):
    cli("run", write(cli.folder, "tasks: {t: {command: [echo, hi]}}"), "--id", "r")
    assert cli("delete", "r").out == "Deleted r.\n"
    assert list((cli.folder / "home/store").iterdir()) == []
    assert "FAULT" not in cli("doctor").out

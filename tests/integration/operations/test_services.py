"""Diagnosing an installation with `refloat doctor`, and recovering from a bug or a backup."""

import asyncio
import shutil

import pytest

from refloat import Refused
from refloat_scheduler import core
from tests.support.pipelines import lines, write
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


async def test_doctor_and_run_name_what_is_missing(cli, nats, start, runner):
    await start("scheduler", "compiler", "retry")
    await runner.client._bus.js.publish("refloat.commands.RunSubmitted", b"not json")
    following = cli.start(
        "run", write(cli.folder, "tasks: {t: {command: ['true']}}"), REFLOAT_NATS_URL=nats.url
    )
    await eventually(lambda: "no executor of the process back end is running" in following.out)
    doctor = await asyncio.to_thread(cli, "doctor", code=1, REFLOAT_NATS_URL=nats.url)
    assert [line.split()[1] for line in doctor.out.splitlines() if line.startswith("FAULT")] == [
        "tuner",
        "executor",
        "runs",
    ]
    assert "refloat.commands.RunSubmitted: not JSON" in doctor.out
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
    """It follows the steps that the manual gives for a backup and a restore."""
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


def test_delete_and_doctor_with_no_server(cli):
    cli("run", write(cli.folder, "tasks: {t: {command: [echo, hi]}}"), "--id", "r")
    assert cli("delete", "r").out == "Deleted r.\n"
    assert list((cli.folder / "home/store").iterdir()) == []
    assert "FAULT" not in cli("doctor").out

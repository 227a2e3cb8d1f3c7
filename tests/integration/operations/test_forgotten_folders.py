"""An executor removes the attempts' folders that nobody will come back for, and no others."""

from refloat_executor.attempts import folders
from tests.support.waiting import eventually


async def test_only_a_folder_that_nobody_needs_is_removed(start, runner, tmp_path):
    await start("compiler", "scheduler", "retry")
    executor = await start("executor")
    run_id = await runner.submit("tasks: {t: {script: 'HOLD'}}", run_id="live")
    await runner.held()
    parent = tmp_path / "home/attempts"
    (running,) = parent.iterdir()
    # The first stands for an attempt of the live run, which an executor may yet adopt.
    for name in ("live-u-0-1", "ended-t-0-1", "held-t-0-1"):
        (parent / name).mkdir()
    with folders.locked_folder(parent / "held-t-0-1"):
        await folders.sweep(executor._context, executor._backend)
        await eventually(lambda: not (parent / "ended-t-0-1").exists())
        assert {each.name for each in parent.iterdir()} == {
            running.name,
            "live-u-0-1",
            "held-t-0-1",
        }
    assert folders._unlocked_folders(parent).count(running) == 0
    (tmp_path / "gate").touch()
    assert (await runner.wait(run_id)).state == "succeeded"


async def test_an_executor_sweeps_when_it_starts(start, tmp_path):
    (left := tmp_path / "home/attempts/ended-t-0-1/work").mkdir(parents=True)
    await start("executor")
    await eventually(lambda: not left.parent.exists())

"""KFP's workspace at its fixed path, which a process can have only in a sandbox."""

from tests.support.kfp import run_kfp


async def test_each_run_has_its_own_or_fails_before_a_task_starts(mode, refloat):
    if mode == "no_sandbox":
        run = await run_kfp(refloat, "pods:fixed_workspace", state="failed")
        assert "/kfp-workspace needs a sandbox" in run.cause.message
        return
    for _ in range(2):
        assert (await run_kfp(refloat, "pods:fixed_workspace")).outputs == {"Output": "shared"}

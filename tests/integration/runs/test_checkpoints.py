"""A checkpoint reaches the next attempt, also after a resume or the loss of an executor."""

import asyncio

import pytest

from tests.support.pipelines import verdicts
from tests.support.waiting import eventually


async def test_a_checkpoint_goes_on_across_attempts_and_retry(refloat, tmp_path):
    run = await refloat.run("""
        tasks:
          t:
            script: cd "$REFLOAT_CHECKPOINT"; ln -sfn gone dangling; ln -sfn log latest; echo $REFLOAT_ATTEMPT >> latest; cat log; test $REFLOAT_ATTEMPT = 3
            checkpoint: {every: 1h}
            retry: {limit: 1, backoff: 0}
        """)
    [saved] = (tmp_path / "home/store").glob("**/checkpoints/*/*/log")
    half = saved.parent.with_name("000000009-0")  # A later save that was cut short.
    half.mkdir()
    (half / "log").write_text("torn")
    await refloat.client.retry(run.run_id)
    assert await refloat.log(await refloat.wait(run.run_id), "t") == "1\n2\n3\n"
    await eventually(lambda: not saved.parent.parent.exists())


@pytest.mark.slow
async def test_a_task_whose_machine_is_lost_goes_on_from_its_last_interval(
    start, runner, cli, nats, tmp_path
):
    await start("compiler", "scheduler", "retry")
    store = tmp_path / "store"
    lost = cli.start(
        "serve",
        "executor",
        "--home",
        tmp_path / "lost",
        "--store",
        store,
        REFLOAT_NATS_URL=nats.url,
    )
    run_id = await runner.submit("""
        tasks:
          t: {script: 'cd "$REFLOAT_CHECKPOINT"; cat step 2>&- && exit; echo 41 > new; mv new step; HOLD', checkpoint: {every: 0.1}}
        """)
    await eventually(
        lambda: [
            path for path in store.glob("**/*.saved") if (path.with_suffix("") / "step").exists()
        ]
    )
    await asyncio.to_thread(lost.kill)
    await start("executor", store=str(store))
    run = await runner.wait(run_id)
    assert verdicts(run.node("t")) == [("system", "executor-lost"), None]
    assert await runner.log(run, "t") == "41\n"

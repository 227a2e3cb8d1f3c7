"""Runs that overlap, are retried late or expire never let a worse model be published."""

import pytest

from refloat.common.errors import Refused
from tests.support.pipelines import lines, write
from tests.support.waiting import eventually

SOURCE = """
    name: train
    params: {auc: 0.5, waits_in: nowhere}
    previous: {champion: {labels: {published: "true"}}}
    labels: {published: "${{ tasks.publish.state == 'succeeded' }}"}
    defaults: {retry: 0, env: {AUC: "${{ params.auc }}", WAITS_IN: "${{ params.waits_in }}"}}
    tasks:
      fit: {script: 'if [ $WAITS_IN = fit ]; then HOLD; fi; echo $AUC >> "$SCRATCH/fits"'}
      publish:
        after: [fit]
        when: ${{ previous.champion == null || params.auc > previous.champion.outputs.auc }}
        script: test ! -e "$SCRATCH/broken" && echo $AUC >> "$SCRATCH/published"
      last: {after: [publish], script: 'if [ $WAITS_IN = last ]; then HOLD; fi'}
    outputs: {auc: "${{ params.auc }}", against: "${{ previous.champion.run_id }}"}
"""


async def test_a_run_that_was_overtaken_stops_and_is_held_against_the_new_champion(
    refloat, client, tmp_path
):
    await refloat.submit(SOURCE, {"auc": 0.7, "waits_in": "fit"}, run_id="worse")
    await refloat.submit(SOURCE, {"auc": 0.9, "waits_in": "fit"}, run_id="better")
    await refloat.held(2)
    await refloat.run(SOURCE, {"auc": 0.8}, run_id="quick")
    (tmp_path / "gate").touch()
    for run_id in ("worse", "better"):
        cause = (await refloat.wait(run_id)).cause
        assert (cause.node_id, cause.rule) == ("publish", "previous-outdated")
        assert "run quick has got published=true since" in cause.message
    with pytest.raises(Refused, match="retry the whole run"):
        await client.retry("worse", only_nodes=["publish"])
    assert ("fit", "keep") in [(e.node_id, e.action) for e in await client.forecast("worse")]

    for run_id in ("worse", "better"):
        await client.retry(run_id)
        assert (await refloat.wait(run_id)).outputs["against"] == "quick"
    assert lines(tmp_path / "published") == ["0.8", "0.9"]
    assert len(lines(tmp_path / "fits")) == 3


@pytest.mark.slow
async def test_a_run_waits_for_one_that_has_published_and_not_ended(refloat, client, tmp_path):
    await refloat.submit(SOURCE, {"auc": 0.9, "waits_in": "last"}, run_id="first")
    await refloat.held()
    await refloat.submit(SOURCE, {"auc": 0.7}, run_id="second")
    await refloat.until("second", "PoolWanted")
    assert "held by publish of run first" in (await client.get("second")).node("publish").reason
    (tmp_path / "gate").touch()
    assert (await refloat.wait("second")).cause.rule == "previous-outdated"
    assert lines(tmp_path / "published") == ["0.9"]


@pytest.mark.slow
async def test_a_late_retry_publishes_only_the_best_and_then_sets_the_bar(
    refloat, client, tmp_path
):
    await refloat.run(SOURCE, {"auc": 0.4})
    await refloat.run(SOURCE, {"auc": 0.5}, run_id="old")
    (tmp_path / "broken").touch()
    await refloat.run(SOURCE, {"auc": 0.6}, run_id="failed")
    (tmp_path / "broken").unlink()
    await refloat.run(SOURCE, {"auc": 0.8}, run_id="new")

    with pytest.raises(Refused, match="could run publish again with a worse result"):
        await client.retry("new", params={"auc": 0.6})
    with pytest.raises(Refused, match="could run publish again with a worse result"):
        await client.retry("new", params={"auc": 0.6}, keep_nodes=["publish"])
    replacing = {"params": {"auc": 0.9}, "from_nodes": ["publish"]}
    for run_id, options in (("failed", {}), ("old", replacing)):
        await client.retry(run_id, **options)
        assert (await refloat.wait(run_id)).cause.rule == "previous-outdated"
        await client.retry(run_id)
        assert (await refloat.wait(run_id)).outputs["against"] == "new"
    assert (await refloat.run(SOURCE, {"auc": 0.85})).outputs["against"] == "old"
    assert lines(tmp_path / "published") == ["0.4", "0.5", "0.8", "0.9"]


@pytest.mark.slow
async def test_a_stored_pipelines_run_stays_its_own_after_a_fix(refloat, client, tmp_path):
    await client.deploy(write(tmp_path, SOURCE), name="nightly")
    trigger = {"run": "nightly", "when": "trigger.run.pipeline != null"}
    await client.deploy({"name": "next", "triggers": [trigger], "tasks": {"t": {"script": ":"}}})
    (tmp_path / "broken").touch()
    await refloat.wait(await client.submit("nightly@1", {"auc": 0.9}, run_id="fixed"))
    await client.retry("fixed", pipeline=write(tmp_path, SOURCE.replace("/broken", "/other")))
    run = await refloat.wait("fixed")
    assert (run.state, run.pipeline, run.revised_from) == ("succeeded", None, "nightly@1")
    await eventually(lambda: client.list(name="next"))
    later = await refloat.wait(await client.submit("nightly@1"))
    assert later.outputs["against"] == "fixed"


@pytest.mark.slow
async def test_retention_keeps_a_champion_until_it_is_replaced(start, runner, client, tmp_path):
    async def only_left(run_id):
        return [run.run_id for run in await client.list()] == [run_id]

    await start(retention="100ms")
    await runner.submit(SOURCE, {"auc": 0.8}, run_id="first")
    await eventually(lambda: client.list(state="succeeded"))
    for count, (run_id, auc, left) in enumerate((("a", 0.7, "first"), ("b", 0.9, "b")), 2):
        await runner.submit(SOURCE, {"auc": auc}, run_id=run_id)
        await eventually(lambda count=count: len(lines(tmp_path / "fits")) == count)
        await eventually(lambda left=left: only_left(left))
    assert lines(tmp_path / "published") == ["0.8", "0.9"]


BREAKABLE = """
    name: train
    params: {auc: 0.5}
    previous: {champion: {labels: {published: "true"}}, twin: {labels: {published: "true"}}}
    labels:
      published: ${{ tasks.publish.state == 'succeeded' }}
      told: ${{ tasks.tell.state }}
    defaults: {retry: 0, env: {AUC: "${{ params.auc }}"}}
    tasks:
      publish:
        when: ${{ previous.champion == null || params.auc > previous.champion.outputs.auc }}
        tasks:
          upload: {script: 'echo $AUC >> "$SCRATCH/published"'}
          restart: {after: [upload], script: 'test ! -e "$SCRATCH/restart"'}
      deploy:
        when: ${{ tasks.publish.state == 'succeeded' }}
        script: test ! -e "$SCRATCH/deploy" && echo $AUC >> "$SCRATCH/deployed"
      tell: {script: 'test ! -e "$SCRATCH/tell"'}
    outputs: {auc: "${{ params.auc }}"}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "aucs", "published", "deployed"),
    [
        ("tell", (0.5, 0.9), ["0.5", "0.9"], ["0.5", "0.9"]),
        ("deploy", (0.5, 0.9), ["0.5", "0.9"], ["0.9"]),
        ("restart", (0.9, 0.5), ["0.9", "0.5", "0.9"], ["0.5", "0.9"]),
    ],
)
async def test_the_best_is_live_wherever_a_run_failed_before_its_late_retry(
    refloat, client, tmp_path, broken, aucs, published, deployed
):
    (tmp_path / broken).touch()
    run = await refloat.run(BREAKABLE, {"auc": aucs[0]})
    (tmp_path / broken).unlink()
    await refloat.run(BREAKABLE, {"auc": aucs[1]})
    for _ in range(2):
        if run.state == "failed":
            await client.retry(run.run_id)
            run = await refloat.wait(run.run_id)
    assert run.state == "succeeded"
    await refloat.run(BREAKABLE, {"auc": 0.6})
    assert (lines(tmp_path / "published"), lines(tmp_path / "deployed")) == (published, deployed)


@pytest.mark.slow
async def test_nothing_is_published_over_a_run_that_was_cancelled_by_force(
    refloat, client, tmp_path
):
    await refloat.submit(SOURCE, {"auc": 0.9, "waits_in": "last"}, run_id="forced")
    await refloat.held()
    await client.cancel("forced", force=True)
    (tmp_path / "gate").touch()
    worse = await refloat.run(SOURCE, {"auc": 0.6}, run_id="worse")
    assert "run forced was ended at once after publish had succeeded" in worse.cause.message
    for run_id in ("forced", "worse"):
        await client.retry(run_id)
        assert (await refloat.wait(run_id)).state == "succeeded"
    assert lines(tmp_path / "published") == ["0.9"]


@pytest.mark.slow
async def test_a_retry_sees_the_score_that_its_champion_lacked(refloat, client, tmp_path):
    source = BREAKABLE.replace('{auc: "${{ params.auc }}"}', '{auc: "${{ tasks.tell.outputs.a }}"}')
    source = source.replace(
        """tell"'}""", """tell" && echo 0.5 > $REFLOAT_OUTPUTS/a', outputs: {a: float}}"""
    )
    (tmp_path / "tell").touch()
    await refloat.run(source, run_id="first")
    (tmp_path / "tell").unlink()
    assert (await refloat.run(source, {"auc": 0.9}, run_id="second")).cause.node_id == "publish"
    for run_id in ("first", "second"):
        await client.retry(run_id)
        assert (await refloat.wait(run_id)).state == "succeeded"
    assert lines(tmp_path / "published") == ["0.5", "0.9"]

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
        assert "found no run, but run quick has got published=true since" in cause.message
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
    await refloat.run(SOURCE, {"auc": 0.5}, run_id="old")
    (tmp_path / "broken").touch()
    await refloat.run(SOURCE, {"auc": 0.6}, run_id="failed")
    (tmp_path / "broken").unlink()
    await refloat.run(SOURCE, {"auc": 0.8}, run_id="new")

    for run_id, params in (("failed", None), ("old", {"auc": 0.9})):
        await client.retry(run_id, params=params)
        assert (await refloat.wait(run_id)).cause.rule == "previous-outdated"
        await client.retry(run_id)
        assert (await refloat.wait(run_id)).outputs["against"] == "new"
    assert (await refloat.run(SOURCE, {"auc": 0.85})).outputs["against"] == "old"
    assert lines(tmp_path / "published") == ["0.5", "0.8", "0.9"]


@pytest.mark.slow
async def test_a_stored_pipelines_run_stays_its_own_after_a_fix(refloat, client, tmp_path):
    await client.deploy(write(tmp_path, SOURCE), name="nightly")
    await client.deploy("name: next\ntriggers: [{run: nightly}]\ntasks: {t: {command: ['true']}}")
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

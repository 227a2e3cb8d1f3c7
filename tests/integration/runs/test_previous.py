"""A pipeline that publishes only what beats the last published model, by `labels` and `previous`."""

import pytest

from refloat.bus.run_index import RunIndex
from tests.support.pipelines import stored_files, write
from tests.support.waiting import eventually

CHAMPION = """
    name: train
    params: {auc: 0.5, ending: "true"}
    previous: {champion: {labels: {published: "true"}}}
    labels: {published: "${{ tasks.publish.state == 'succeeded' }}"}
    tasks:
      fit:
        env: {AUC: "${{ params.auc }}"}
        script: echo "model $AUC" > "$REFLOAT_OUTPUTS/model"
        outputs: {model: path}
      publish:
        after: [fit]
        when: ${{ previous.champion == null || params.auc > previous.champion.outputs.auc }}
        command: ["true"]
      last: {after: [publish], retry: 0, command: [sh, -c, "${{ params.ending }}"]}
      old:
        after: [last]
        when: ${{ previous.champion != null }}
        command: [cat, "${{ previous.champion.outputs.model }}"]
    outputs:
      auc: ${{ params.auc }}
      model: ${{ tasks.fit.outputs.model }}
      against: ${{ previous.champion.run_id }}
"""


def outcome(run):
    return run.state, run.labels["published"], run.outputs.get("against")


async def test_each_run_is_held_against_the_last_that_published(refloat, client, tmp_path):
    async def train(run_id, auc, ending="true"):
        return outcome(await refloat.run(CHAMPION, {"auc": auc, "ending": ending}, run_id=run_id))

    gate = 'test -e "$SCRATCH/gate"'
    await refloat.run(CHAMPION.replace("name: train", "name: other"), {"auc": 0.99})
    assert await train("first", 0.6) == ("succeeded", "true", None)
    assert await train("worse", 0.5) == ("succeeded", "false", "first")
    assert await train("broke", 0.7, gate) == ("failed", "true", None)
    assert await train("equal", 0.7) == ("succeeded", "false", "broke")

    await client.delete("first")
    await client.delete("worse")
    await eventually(lambda: not any("first-" in str(path) for path in stored_files(tmp_path)))
    await client.retry("broke", params={"ending": "true"})
    assert outcome(await refloat.wait("broke")) == ("succeeded", "true", "first")
    assert await refloat.log("broke", "old") == "model 0.6\n"
    assert await train("best", 0.8) == ("succeeded", "true", "broke")

    # The retry publishes nothing, so what the run published before is still the best.
    await client.retry("best", params={"auc": 0.1}, from_nodes=["publish"])
    assert outcome(await refloat.wait("best")) == ("succeeded", "false", "broke")
    assert await train("last", 0.78) == ("succeeded", "false", "best")
    assert await refloat.log("last", "old") == "model 0.8\n"

    given = await refloat.run(CHAMPION, labels={"published": "true"})
    assert (given.state, given.name) == ("rejected", "train")


@pytest.mark.slow
async def test_a_fixed_label_counts_only_in_a_run_that_succeeded(refloat, client):
    source = """
        name: train
        params: {kind: a, program: "true"}
        previous: {last: {labels: {kind: "${{ params.kind }}"}}}
        labels: {kind: "${{ params.kind }}"}
        tasks: {t: {command: ["${{ params.program }}"], retry: 0}}
        outputs: {found: "${{ previous.last.run_id }}"}
    """
    await refloat.run(source, run_id="a")
    await refloat.run(source, {"kind": "b"}, run_id="b")
    await refloat.run(source, {"program": "false"})
    assert (await refloat.run(source, run_id="again")).outputs == {"found": "a"}
    await client.retry("again", params={"kind": "b"})
    run = await refloat.wait("again")
    assert (run.outputs, run.labels) == ({"found": "b"}, {"kind": "b"})

    # A resume that looks for the first time must not find the run itself.
    fixed = source.replace('{labels: {kind: "${{ params.kind }}"}}', "{}")
    await client.retry("again", pipeline=write(refloat.folder, fixed))
    assert (await refloat.wait("again")).outputs == {"found": "b"}


@pytest.mark.slow
async def test_a_forced_cancel_works_out_no_label_and_takes_none_away(refloat, client, tmp_path):
    source = CHAMPION.replace('[sh, -c, "${{ params.ending }}"]', "[sh, -c, 'HOLD']")
    await refloat.submit(source, {"auc": 0.9}, run_id="forced")
    await refloat.held()
    await client.cancel("forced", force=True)
    assert (await refloat.wait("forced")).labels == {}
    await client.delete("forced")

    await refloat.submit(source, {"auc": 0.6}, run_id="asked")
    await refloat.held(2)
    await client.cancel("asked")
    assert outcome(await refloat.wait("asked")) == ("cancelled", "true", None)
    await client.retry("asked")
    await refloat.held(3)
    await client.cancel("asked", force=True)
    assert outcome(await refloat.wait("asked")) == ("cancelled", "true", None)

    assert outcome(await refloat.run(CHAMPION, run_id="next")) == ("succeeded", "false", "asked")
    lineage = await client._reader.lineage("next", None, "against")
    assert [(each.run_id, each.node_id) for each in lineage.makers] == [("asked", "fit")]


@pytest.mark.slow
async def test_an_index_that_lags_or_a_damaged_journal_hides_no_champion(refloat, client):
    await refloat.run(CHAMPION, {"auc": 0.9}, run_id="best")
    bus, index = client._bus, RunIndex(client._bus)
    await eventually(lambda: client.list(state="succeeded"))
    listed = await index.get("best")
    behind = listed.model_copy(update={"state": "running", "finished_at": None, "labels": {}})
    bucket = await bus.bucket(bus.topology.index_bucket)
    await bucket.put("best", behind.model_dump_json().encode())
    assert outcome(await refloat.run(CHAMPION)) == ("succeeded", "false", "best")

    await bucket.put("best", listed.model_dump_json().encode())
    await bus.js.publish(bus.topology.journal("best"), b"damaged")
    [problem] = (await refloat.run(CHAMPION)).problems
    assert problem.path == "previous.champion" and "best cannot be read" in problem.message

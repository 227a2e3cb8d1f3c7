"""What made an output: through groups, loops, the cache, retries and triggers."""

import pytest

from tests.support.pipelines import write
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ECHO = """script: 'echo "$IN" > "$REFLOAT_OUTPUTS/o"', outputs: {o: str}"""
FLOW = """
    params: {word: one, rate: 1}
    tasks:
      load: {cache: true, env: {IN: "${{ params.word }}"}, ECHO}
      aside: {env: {IN: x}, ECHO}
      parts: {for_each: [a, b], env: {IN: "${{ tasks.load.outputs.o }}${{ item }}"}, ECHO}
      fit:
        for_each: ${{ tasks.parts.outputs.o }}
        pipeline: inner.yaml
        params: {data: "${{ item }}", rate: "${{ params.rate }}"}
    outputs: {models: "${{ tasks.fit.outputs.model }}"}
""".replace("ECHO", ECHO)
INNER = """
    params: {data: {type: str}, rate: 0}
    tasks: {t: {env: {IN: "${{ params.data }}${{ params.rate }}"}, ECHO}}
    outputs: {model: "${{ tasks.t.outputs.o }}"}
""".replace("ECHO", ECHO)


def makers(lineage):
    return [f"{each.run_id}:{each.node_id}#{each.attempt}" for each in lineage.makers]


def parameters(lineage):
    sources = (s for maker in lineage.makers for given in maker.inputs for s in given.sources)
    return {f"{each.run_id}:{each.parameter}" for each in sources if each.parameter}


async def test_an_item_is_traced_through_loops_the_cache_and_a_retry(refloat, client, tmp_path):
    write(tmp_path, INNER, "inner.yaml")
    trace = client._reader.lineage
    await refloat.run(FLOW, run_id="a")
    assert (await refloat.run(FLOW, run_id="b")).outputs == {"models": ["onea1", "oneb1"]}
    found = await trace("b", "fit[1]", "model")
    assert makers(found) == ["b:fit[1]/t#1", "b:parts[1]#1", "b:load#1", "a:load#1"]
    assert (found.value, parameters(found), found.notes) == ("oneb1", {"a:word"}, [])
    assert [given.value for given in found.makers[0].inputs] == ["oneb", 1]
    assert len((await trace("b", None, "models")).makers) == 6

    await client.retry("a", params={"word": "two"})
    await client.retry("b", params={"rate": 2})
    await refloat.wait("a")
    await refloat.wait("b")
    found = await trace("b", "fit[1]", "model")
    assert makers(found) == ["b:fit[1]/t#2", "b:parts[1]#1", "b:load#1", "a:load#1"]
    assert [each.epoch for each in found.makers] == [2, 1, 1, 1]
    assert [given.value for given in found.makers[-1].inputs] == ["one"]

    # Another run that takes the id of a deleted one has made nothing of this.
    await client.delete("a")
    await refloat.run(FLOW, {"word": "three"}, run_id="a")
    found = await trace("b", "load", "o")
    assert (makers(found), parameters(found)) == (["b:load#1"], {"b:word"})
    assert "whose record of it is gone" in found.notes[0]


async def test_a_kept_result_is_traced_to_the_attempt_that_made_it(start, runner, client):
    await start(slots=1)
    source = (
        f"params: {{word: one}}\ntasks: {{t: {{env: {{IN: '${{{{ params.word }}}}'}}, {ECHO}}}}}"
    )
    await runner.run(source, run_id="r")
    await runner.submit("tasks: {t: {script: 'HOLD'}}")
    await runner.held()
    await client.retry("r", params={"word": "two"})
    await client.cancel("r")
    await runner.wait("r")
    await client.retry("r", params={"word": "one"})
    assert (await runner.wait("r")).node("t").kept
    [maker] = (await client._reader.lineage("r", "t", "o")).makers
    assert (maker.attempt, maker.inputs[0].value) == (1, "one")


async def test_a_value_is_traced_across_a_trigger_to_the_run_as_it_was(refloat, client):
    ingest = """
        params: {day: monday}
        tasks: {rows: {env: {IN: "${{ params.day }}"}, ECHO}, log: {env: {IN: x}, ECHO}}
        outputs: {data: "${{ tasks.rows.outputs.o }}", run: "${{ tasks.log.outputs.o }}"}
    """
    train = """
        triggers: [{run: ingest, params: {data: "${{ trigger.run.outputs.data }}"}}]
        params: {data: none}
        tasks: {fit: {env: {IN: "${{ params.data }}"}, ECHO}}
    """
    for name, source in (("ingest", ingest), ("train", train)):
        await client.deploy(write(refloat.folder, source.replace("ECHO", ECHO)), name=name)
    await client.submit("ingest@1", run_id="up")
    [run] = await eventually(lambda: client.list(name="train", state="succeeded"))
    await client.pause("train")
    await client.retry("up", params={"day": "tuesday"})
    await refloat.wait("up")

    found = await client._reader.lineage(run.run_id, "fit", "o")
    assert makers(found) == [f"{run.run_id}:fit#1", "up:rows#1"]
    assert (found.makers[1].inputs[0].value, found.makers[1].pipeline) == ("monday", "ingest@1")
    await client.delete("up")
    found = await client._reader.lineage(run.run_id, "fit", "o")
    assert (len(found.makers), "up has been deleted" in found.notes[0]) == (1, True)


async def test_a_generated_task_is_traced_to_its_generator_and_that_to_a_searchs_best(
    refloat, client
):
    source = """
        tasks:
          tune:
            search: {space: {x: [3, 1, 2]}, minimize: loss, algorithm: grid}
            command: [echo, "loss=${{ item.x }}"]
          plan:
            env:
              IN: 'tasks: {t: {script: echo ${{ tasks.tune.outputs.best.params.x }} > $REFLOAT_OUTPUTS/o, outputs: {o: int}}}'
            script: echo "$IN" > "$REFLOAT_OUTPUTS/o"
            outputs: {o: str}
          final: {pipeline_from: "${{ tasks.plan.outputs.o }}"}
    """
    run = await refloat.run(source, run_id="r")
    assert run.metrics == {"tune.loss": 1}
    best = run.node("tune").outputs["best"]["number"]
    found = await client._reader.lineage("r", "final/t", "o")
    assert makers(found) == ["r:final/t#1", "r:plan#1", f"r:tune[{best}]#1"]

"""When a node takes its result from another run, and when it runs again."""

from pathlib import Path

import pytest

from tests.support.pipelines import verdicts

SOURCE = """
params: {word: a, memory: 1Gi}
defaults: {cache: true, resources: {memory: "${{ params.memory }}"}}
tasks:
  make: {script: echo $WORD > "$REFLOAT_OUTPUTS/data", env: {WORD: "${{ params.word }}"}, outputs: {data: path}}
  use: {command: [cat, "${{ tasks.make.outputs.data }}"]}
  always: {command: ["true"], cache: false}
"""


@pytest.fixture
def hits(refloat):
    """Runs SOURCE, and returns for each node the run whose result it reused, or None."""

    async def hits(run_id, params=None, **options):
        run = await refloat.run(SOURCE, params, run_id=run_id, **options)
        assert run.state == "succeeded"
        assert [verdicts(node) for node in run.nodes] == [
            [] if node.cached_from else [None] for node in run.nodes
        ]
        return [node.cached_from for node in run.nodes]

    return hits


@pytest.fixture
async def first_run(hits):
    """Fills the cache, by a run named `first`."""
    assert await hits("first") == [None, None, None]


async def test_a_change_of_resources_is_still_a_hit(first_run, hits, refloat, tmp_path):
    assert await hits("larger", {"memory": "2Gi"}) == ["first", "first", None]
    assert (
        await refloat.client.download("larger", "make", "data", tmp_path / "data")
    ).read_text() == "a\n"


async def test_a_change_of_a_variable_is_a_miss(first_run, hits):
    assert await hits("other-env", {"word": "b"}) == [None, None, None]


async def test_a_run_can_turn_the_cache_off(first_run, hits):
    assert await hits("off", cache=False) == [None, None, None]


async def test_a_lost_artifact_is_made_again_and_its_reader_is_a_hit(first_run, hits, refloat):
    await hits("off", cache=False)  # This run must not replace the entries of the first.
    made = (await refloat.client.get("first")).node("make").outputs["data"]
    Path(made["uri"].removeprefix("file://")).unlink()
    assert await hits("after-loss") == [None, "first", None]


async def test_a_resume_from_a_node_bypasses_the_cache(first_run, hits, refloat):
    await hits("larger", {"memory": "2Gi"})
    await refloat.client.retry("larger", from_nodes=["make"])
    assert [node.cached_from for node in (await refloat.wait("larger")).nodes] == [None, None, None]


async def test_the_same_bytes_rerun_nothing(refloat):
    source = """
        params: {note: a}
        tasks:
          ingest: {env: {N: "${{ params.note }}"}, script: 'echo rows > "$REFLOAT_OUTPUTS/data"', outputs: {data: path}}
          fit: {cache: true, command: [cat, "${{ tasks.ingest.outputs.data }}"]}
    """
    first = await refloat.run(source)
    assert (await refloat.run(source)).node("fit").cached_from == first.run_id
    await refloat.client.retry(first.run_id, params={"note": "b"})
    retried = await refloat.wait(first.run_id)
    assert [len(node.attempts) for node in retried.nodes] == [2, 1]


async def test_cached_replicates_stay_apart(refloat):
    source = """
        tasks: {draw: {for_each: [a, b, c], cache: true, script: 'od -An -N8 -tx8 /dev/urandom > "$REFLOAT_OUTPUTS/n"', outputs: {n: str}}}
        outputs: {n: "${{ tasks.draw.outputs.n }}"}
    """
    first, second = await refloat.run(source), await refloat.run(source)
    assert (len(set(first.outputs["n"])), second.outputs) == (3, first.outputs)

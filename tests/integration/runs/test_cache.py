from pathlib import Path

from tests.support.pipelines import verdicts


async def test_the_cache(refloat, tmp_path):
    source = """
        params: {word: a, memory: 1Gi}
        defaults: {cache: true, resources: {memory: "${{ params.memory }}"}}
        tasks:
          make: {script: echo $WORD > "$REFLOAT_OUTPUTS/data", env: {WORD: "${{ params.word }}"}, outputs: {data: path}}
          use: {command: [cat, "${{ tasks.make.outputs.data }}"]}
          always: {command: ["true"], cache: false}
        """

    async def hits(run_id, params=None, **options):
        run = await refloat.run(source, params, run_id=run_id, **options)
        assert run.state == "succeeded"
        assert [verdicts(node) for node in run.nodes] == [
            [] if node.cached_from else [None] for node in run.nodes
        ]
        return [node.cached_from for node in run.nodes]

    assert await hits("first") == [None, None, None]
    assert await hits("larger", {"memory": "2Gi"}) == ["first", "first", None]
    assert (
        await refloat.client.download("larger", "make", "data", tmp_path / "data")
    ).read_text() == "a\n"
    assert await hits("other-env", {"word": "b"}) == [None, None, None]
    assert await hits("off", cache=False) == [None, None, None]
    made = (await refloat.client.get("first")).node("make").outputs["data"]
    Path(made["uri"].removeprefix("file://")).unlink()
    assert await hits("after-loss") == [None, "first", None]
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

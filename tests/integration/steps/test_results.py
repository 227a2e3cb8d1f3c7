"""Metrics, labels and earlier runs in Python steps, and getting a codebase back."""

import pytest

from refloat.client.code_download import code_entries
from refloat.client.downloads import save_entries
from refloat.protocol.events import RunRetryRequested

pytestmark = pytest.mark.slow

CHAMPION = """
    @refloat.task
    def fit(auc: float):
        refloat.report(epoch=1, loss=float("inf"), seed=int(Path("data/seed.txt").read_text()))
        return {"auc": auc, "model": {auc}}

    @refloat.task(cache=True)
    def beats(auc, best):
        return best is None or auc > max(best["outputs"]["model"])

    @refloat.pipeline
    def judge(auc):
        return beats(auc, refloat.previous(published=True))

    @refloat.pipeline
    def train(auc: float = 0.5):
        result = fit(auc)
        is_better = judge(result["auc"])
        refloat.label(published=is_better, note="${{ kept }}")
        return {"model": result["model"], "better": is_better}
"""


async def save_code(client, run_id, to):
    await save_entries(code_entries(client._transport, run_id, None), to)
    return to


async def test_the_code_that_comes_back_runs_against_the_champion(refloat, client, codebase):
    codebase.put("data/seed.txt", "7")
    first = await refloat.run(codebase.write(CHAMPION), run_id="first")
    assert first.labels == {"published": "true", "note": "${{ kept }}"}, first.cause
    assert first.metrics.items() >= {"fit.loss": None, "fit.seed": 7}.items()

    back = await save_code(client, "first", refloat.folder / "back")
    worse = await refloat.run(back / "train.py", {"auc": 0.4}, run_id="worse")
    assert (worse.labels["published"], worse.metrics["fit.seed"]) == ("false", 7)
    lineage = await client._reader.lineage("worse", None, "better")
    assert {(each.run_id, each.code) for each in lineage.makers} == {
        ("worse", "train:beats"),
        ("worse", "train:fit"),
        ("first", "train:fit"),
        ("first", "train:beats"),
    }


async def test_the_step_that_a_label_reads_is_the_one_that_challenges(refloat, codebase):
    codebase.put("data/seed.txt", "7")
    events = await refloat.events((await refloat.run(codebase.write(CHAMPION))).run_id)
    [wanted] = [each for each in events if each.type == "PoolWanted"]
    assert wanted.challenges and wanted.node_id == "judge"


async def test_a_source_that_was_edited_alone_comes_back_as_it_ran(refloat, client, codebase):
    codebase.write("def double(n): return 2 * n")
    source = "tasks: {t: {call: 'train:double', with: {n: 1}, when: '${{ false }}'}}"
    await refloat.run(codebase.put("pipeline.yaml", source), run_id="r")
    edited = source.replace("n: 1", "n: 2")
    await client._transport.send(RunRetryRequested(run_id="r", command_id="edit", source=edited))
    await refloat.wait("r")
    back = await save_code(client, "r", refloat.folder / "back")
    assert (back / "pipeline.yaml").read_text() == edited
    assert (back / "train.py").read_text() == codebase.file.read_text()


async def test_a_comparison_has_diffs_of_the_files_beside_the_modules(refloat, client, codebase):
    for run_id, seed in (("a", "7"), ("b", "8")):
        codebase.put("data/seed.txt", seed)
        codebase.put("notes.txt", {"a": "x\n", "b": "\ufeffx\r\n"}[run_id])
        codebase.put("data/seed.txt.large", seed * 200_000)
        await refloat.run(codebase.write(CHAMPION), run_id=run_id)
    compared = await client._transport.compare(["a", "b"])
    assert [(each.file, each.diff) for each in compared.diffs] == [
        ("data/seed.txt", "@@ -1 +1 @@\n-7\n+8")
    ]
    assert compared.notes[0] == "only line endings or a byte order mark differ in notes.txt"
    assert "there is no diff of data/seed.txt.large" in compared.notes[1]


async def test_what_a_skipped_task_would_have_used_is_no_difference(refloat, client):
    source = """
        params: {wanted: true, program: "true"}
        tasks:
          always: {command: ["${{ params.program }}"]}
          maybe: {when: "${{ params.wanted }}", command: [ls]}
    """
    runs = {"all": {}, "skips": {"wanted": False}, "other": {"program": "echo"}}
    for run_id, params in runs.items():
        await refloat.run(source, params, run_id=run_id)
    for run_id, differing in (("skips", []), ("other", ["program of the system"])):
        rows = (await client._transport.compare(["all", run_id])).environment
        assert [each.name for each in rows if each.differs] == differing


async def test_two_branches_that_ran_with_different_things_do_differ(refloat, client):
    source = """
        params: {fast: true}
        tasks:
          one: {when: "${{ params.fast }}", command: [ls]}
          other: {when: "${{ !params.fast }}", command: [pwd]}
    """
    for run_id, fast in (("a", True), ("b", False)):
        await refloat.run(source, {"fast": fast}, run_id=run_id)
    rows = (await client._transport.compare(["a", "b"])).environment
    assert [each.name for each in rows if each.differs] == ["program of the system"]

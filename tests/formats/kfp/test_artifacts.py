"""Artifacts, importers, the workspace and the cache."""

import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.support.kfp import nodes_of, notes, run_kfp, shown

pytestmark = pytest.mark.slow


async def test_artifacts_arrive_wherever_they_were_written(refloat):
    run = await run_kfp(refloat, "artifacts:kinds")
    assert run.outputs["Output"] == [
        "tree", "suffixed", "elsewhere", "elsewhere",
        "own", ".keras", "https://models.invalid/1", "projects/1/models/2", {"accuracy": 0.75},
    ]  # fmt: skip
    assert shown(run) == ["else", "elsewhere"]
    matrix = run.node("produce").outputs["curve"]["metadata"]["confusionMatrix"]
    assert matrix["rows"] == [{"row": [1, 0]}, {"row": [2, 3]}]
    head = await refloat.client.download(run.run_id, "split", "head", refloat.folder / "head")
    assert head.read_text() == "else"


async def test_a_lone_component_runs_with_its_embedded_file(refloat):
    run = await run_kfp(refloat, "artifacts:embedded")
    assert run.outputs["Output"].startswith('"""Artifacts, their metadata')


async def test_a_pipeline_takes_an_artifact_by_its_path(refloat, tmp_path):
    (tmp_path / "data").write_text("given")
    run = await run_kfp(refloat, "common:read", {"data": str(tmp_path / "data")})
    assert run.outputs == {"said": "given"}


async def test_a_changed_import_is_read_again(refloat, tmp_path):
    for round_, seen in (("1", ["a1", "b1"]), ("2", ["a2", "b2"])):
        for name in "ab":
            (tmp_path / f"{name}.txt").write_text(name + round_)
        run = await run_kfp(refloat, "artifacts:importing", {"folder": str(tmp_path)})
        assert shown(run) == seen
    metadata = {"tag": "t", "t": ["v2!", 1], "version": "v2"}
    copy, given = run.outputs["Output"]
    assert (Path(copy).name, Path(copy).read_text(), given) == ("a.txt", "a2", metadata)


@pytest.fixture
def bucket(monkeypatch):
    """Stands in for S3, so that nothing leaves this process."""

    class Bucket(MemoryFileSystem):
        store, pseudo_dirs, cachable = {}, [""], False

        def find(self, path, detail):
            found = super().find(path, detail=detail)
            return {name.lstrip("/"): info for name, info in found.items()}

    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **_: {"s3": Bucket()}[protocol])
    return Bucket()


async def test_a_bucket_is_fetched_only_for_a_task_that_reads_the_path(refloat, bucket):
    run = await run_kfp(refloat, "artifacts:from_a_bucket", state="failed", cache=False)
    assert "cannot fetch s3://bucket/data.txt" in run.cause.message
    bucket.pipe_file("bucket/data.txt", b"remote")
    run = await run_kfp(refloat, "artifacts:from_a_bucket", cache=False)
    assert run.node("read").outputs == {"said": "remote"}
    assert run.node("uri-of").outputs == {"said": "s3://bucket/data.txt"}
    assert run.node("describe").outputs == {"Output": ["s3://bucket/data.txt", {}]}
    assert run.node("opens-and-names").outputs == {
        "Output": ["s3://bucket/data.txt", "remote", "own"]
    }
    assert run.node("cats-and-names").outputs == {"said": "s3://bucket/data.txt remote\n"}


async def test_each_run_has_a_workspace_of_its_own(refloat):
    for _ in range(2):
        run = await run_kfp(refloat, "pods:workspace")
        assert (run.outputs, shown(run)) == ({"Output": "shared"}, ["imported"])
    assert "not into the workspace" in notes(run)


async def test_the_cache_follows_each_tasks_caching_options(refloat):
    def hits(run):
        return {node.id for node in run.nodes if node.cached_from}

    first = await run_kfp(refloat, "caching:cached")
    second = await run_kfp(refloat, "caching:cached", {"salt": "b"})
    assert hits(second) == {"shell", "shell-4", "write", "read"}
    same = [n.id for n in nodes_of(second, "shell") if n.outputs == first.node(n.id).outputs]
    assert same == ["shell", "shell-4"]

    stored = Path(first.node("write").outputs["data"]["uri"].removeprefix("file://"))
    shutil.rmtree(stored.parent)
    third = await run_kfp(refloat, "caching:cached")
    # The artifact is made again with the same bytes, so its reader need not run.
    assert hits(third) == {"shell", "shell-2", "shell-4", "read"}
    assert third.node("read").outputs == {"said": "data"}
    assert hits(await run_kfp(refloat, "caching:cached", cache=False)) == set()

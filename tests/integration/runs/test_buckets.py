"""GCS and Azure as the store and as the source of imports, through their real libraries."""

import asyncio

import fsspec
import pytest

from refloat.protocol.file_trees import list_tree
from refloat_executor.storage import store as stores
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.health import check_store
from tests.support import buckets
from tests.support.cli import REPOSITORY
from tests.support.kfp import run_kfp
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

NAMES = ["plain", "a b", "[*]", "50%25", "take#1", "take#2", "why?a=1", "a+b", "é"]
"""A library may read these as a part of a URL or as a glob pattern."""


@pytest.fixture(params=[buckets.gcs, *([buckets.azure] if buckets.AZURITE else [])])
def bucket(request, monkeypatch):
    with request.param(monkeypatch) as url:
        yield url


# Azure's library sends each part as bytes, from an event loop that does nothing else.
@pytest.mark.filterwarnings("ignore:Sending a large body:ResourceWarning")
def test_files_come_back_as_they_were_stored(bucket, tmp_path):
    folder = tmp_path / "data"
    (folder / "empty").mkdir(parents=True)
    files = {name: name.encode() for name in NAMES}
    files |= {"nothing": b"", "in-parts": bytes(range(256)) * (stores._BLOCK // 256) + b"end"}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    store = stores.open_store(f"{bucket}/refloat", tmp_path)
    assert check_store(store).ok

    content = ContentStore(store)
    digest = content.put(list_tree({"data": folder}), "owner")
    content.fetch(digest, tmp_path / "artifact")
    store.put_path(folder, "checkpoint")
    store.fetch("checkpoint", tmp_path / "checkpoint")
    for copy in (tmp_path / "artifact/data", tmp_path / "checkpoint"):
        assert {path.name: path.read_bytes() for path in copy.iterdir() if path.is_file()} == files
        assert (copy / "empty").is_dir()
    assert store.read("checkpoint/in-parts", stores._BLOCK - 1, 3) == b"\xffen"
    assert sorted(store.names("checkpoint")) == sorted(store.stamps("checkpoint")) == sorted(files)

    assert content.is_intact(digest)
    store.write(store.key_of(content.uri(digest, "data/plain")), b"PLAIN")
    assert not content.is_intact(digest)
    store.remove("checkpoint")
    assert (store.names("checkpoint"), store.exists("checkpoint/plain")) == ([], False)
    with pytest.raises(FileNotFoundError):
        store.read("checkpoint/plain")


async def test_a_run_keeps_its_files_in_the_bucket_until_it_is_deleted(bucket, start, runner):
    await start(store=f"{bucket}/refloat")
    source = """
        tasks:
          make:
            script: cd "$REFLOAT_CHECKPOINT"; cp step "$REFLOAT_OUTPUTS" && exit; echo 41 > step; exit 1
            checkpoint: {every: 1h}
            retry: {limit: 1, backoff: 0}
            cache: true
            outputs: {step: path}
          use:
            command: [cat, "${{ tasks.make.outputs.step }}"]
        """
    first, second = await runner.run(source), await runner.run(source)
    assert [await runner.log(run, "use") for run in (first, second)] == ["41\n"] * 2
    assert second.node("make").cached_from
    uri = first.node("make").outputs["step"]["uri"]
    assert uri.startswith(f"{bucket}/refloat/")
    files, path = fsspec.url_to_fs(uri, use_listings_cache=False)
    assert await asyncio.to_thread(files.cat_file, path) == b"41\n"
    for run in (first, second):
        await runner.client.delete(run.run_id)
    await eventually(lambda: not files.exists(path))


async def test_an_import_is_fetched_again_when_it_has_changed(bucket, refloat):
    files, root = fsspec.url_to_fs(bucket)
    params = {"uri": f"{bucket}/data/one"}
    missing = await run_kfp(refloat, "keeping:imports", params, "failed")
    assert missing.cause.message.endswith(
        f"cannot fetch {bucket}/data/one: there is no such object"
    )
    for text in ("old", "new"):
        files.pipe_file(f"{root}/data/one", text.encode())
        assert (await run_kfp(refloat, "keeping:imports", params)).outputs == {"Output": text}
    for name in ("data/two", "data-of-others"):
        files.pipe_file(f"{root}/{name}", b"")
    run = await run_kfp(refloat, "keeping:counts", {"uri": f"{bucket}/data/"})
    assert run.outputs == {"Output": 2}


def test_the_command_runs_an_example_and_exits_cleanly(bucket, cli):
    example, store = REPOSITORY / "examples/flaky.yaml", f"{bucket}/refloat"
    run = cli("run", example, "--id", "r", "--json", REFLOAT_STORE=store)
    assert run.json["outputs"] == {"slope": 3.0} and "Unclosed" not in run.err
    assert cli("logs", "r", "report", REFLOAT_STORE=store).out == "The slope is 3.0\n"

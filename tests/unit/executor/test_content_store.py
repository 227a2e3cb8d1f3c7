"""The content store, on a local folder and through fsspec."""

import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import pytest

from refloat.common.problems import Invalid
from refloat.protocol.file_trees import list_tree
from refloat.protocol.internal import Piece, Upload
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.failures import Failed
from refloat_executor.storage import disk, owners, uploads
from refloat_executor.storage.archives import BLOCK, Archive
from refloat_executor.storage.content import ContentStore, Damaged
from refloat_executor.storage.store import RemoteStore, Store


@pytest.fixture(params=["local", "fsspec"])
def content(request, tmp_path):
    root = tmp_path / "store"
    return ContentStore(Store(root) if request.param == "local" else RemoteStore(f"local://{root}"))


def model(folder):
    """Write a folder with a large file, a program, a link and an empty folder, and list it."""
    (folder / "model/empty").mkdir(parents=True)
    (folder / "model/weights").write_bytes(b"w" * 3_000_000)
    (folder / "model/run").write_text("#!/bin/sh")
    (folder / "model/run").chmod(0o755)
    (folder / "model/latest.refloat-link").write_text("weights")
    return list_tree({"model": folder / "model"})


def test_content_comes_back_whole_is_stored_once_and_goes_with_its_last_owner(content, tmp_path):
    digest = content.put(model(tmp_path / "a"), "first")
    assert content.put(model(tmp_path / "b"), "second") == digest
    assert len(list((tmp_path / "store").rglob("weights"))) == 1
    owners.remove_run(content.store, "first")
    content.fetch(digest, copy := tmp_path / "copy")
    assert (copy / "model/latest").readlink() == Path("weights")
    assert (copy / "model/empty").is_dir()
    assert (copy / "model/latest").stat().st_size == 3_000_000
    assert os.access(copy / "model/run", os.X_OK)
    owners.remove_run(content.store, "second")
    assert [path for path in (tmp_path / "store").rglob("*") if path.is_file()] == []


def test_a_link_is_not_laid_out_among_a_codebases_files(content, tmp_path):
    digest = content.put(model(tmp_path / "a"), "first")
    with pytest.raises(Damaged, match="is a link"):
        content.fetch(digest, tmp_path / "work", {"model/run", "model/latest"})
    assert not (tmp_path / "work").exists()


async def test_an_input_is_not_fetched_through_another_ones_link(tmp_path):
    (kept := tmp_path / "home/secrets").mkdir(parents=True)
    (inputs := tmp_path / "attempt/inputs").mkdir(parents=True)
    (inputs / "link").symlink_to(kept.parent)
    attempt = SimpleNamespace(folder=inputs.parent)
    with pytest.raises(Failed):
        await AttemptContext.fetch(attempt, "any", "inputs/link/secrets")
    assert kept.exists()


def test_a_late_copy_of_an_uploads_first_piece_changes_nothing(content, tmp_path):
    first, second = Piece(name="f", data=b"ab"), Piece(name="f", offset=2, data=b"cd")
    upload = Upload(id="0" * 16, pieces=[first, second, first], finish="f")
    digest, _ = content.locate(uploads.receive(upload, content, tmp_path))
    content.fetch(digest, tmp_path / "copy")
    assert (tmp_path / "copy/f").read_bytes() == b"abcd"


def test_a_file_that_was_corrupted_without_a_new_stamp_is_caught_when_it_is_read(
    content, tmp_path, monkeypatch
):
    digest = content.put(model(tmp_path / "a"), "run")
    stamps = content.store.stamps(f"shared/content/{digest}")
    monkeypatch.setattr(content.store, "stamps", lambda _: stamps)
    (weights := next((tmp_path / "store").rglob("weights"))).chmod(0o644)
    weights.write_bytes(b"x" * 3_000_000)
    assert content.is_intact(digest)
    with pytest.raises(Damaged, match="weights is not what was stored"):
        content.fetch(digest, tmp_path / "copy")
    assert not content.is_intact(digest)
    content.put(model(tmp_path / "b"), "run")
    content.fetch(digest, tmp_path / "copy")


def test_a_delete_never_takes_content_from_a_run_that_is_storing_it(content, tmp_path):
    tree = model(tmp_path / "a")
    digest = content.put(tree, "run-0")
    with ThreadPoolExecutor(2) as threads:
        for number in range(1, 15):
            deleting = threads.submit(owners.remove_run, content.store, f"run-{number - 1}")
            content.put(tree, f"run-{number}")
            deleting.result()
            assert content.is_intact(digest)


def test_an_output_is_read_once_and_is_on_the_disk_before_its_listing(tmp_path, monkeypatch):
    tree, synced = model(tmp_path / "a"), []
    monkeypatch.setattr(disk, "sync", lambda path: synced.append(path.stat().st_ino))

    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = bytes_read()
    digest = ContentStore(Store(tmp_path / "store")).put(tree, "run", {path for _, path in tree})
    assert 3_000_000 < bytes_read() - before < 3_500_000
    stored = tmp_path / "store/shared/content" / digest
    listing = synced.index(stored.with_suffix(".json").stat().st_ino)
    assert {path.stat().st_ino for path in (stored, *stored.rglob("*"))} <= set(synced[:listing])
    assert synced[-1] == stored.parent.stat().st_ino


def test_an_archive_ends_at_a_damaged_file_and_keeps_its_length(tmp_path):
    tree = model(tmp_path)
    whole = Archive(tree)
    assert tarfile.open(fileobj=BytesIO(b"".join(whole.pieces()))).getnames()[-1] == "model/weights"  # noqa: SIM115
    next(member for member, _ in tree if member.name == "model/run").digest = "0" * 64
    archive = Archive(tree)
    data = b"".join(archive.pieces())
    assert archive.damaged.name == "model/run"
    assert len(data) == archive.blocks * BLOCK
    assert b"weights\0" not in data[2048:]


@pytest.mark.parametrize(
    ("target", "message"), [(".", "links to a folder around it"), ("absent", "broken link")]
)
def test_what_cannot_be_stored_is_named(tmp_path, target, message):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(Invalid, match=message):
        list_tree({"out": tmp_path})

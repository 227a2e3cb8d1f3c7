"""A save that runs out of room leaves none of its data behind."""

import errno
import shutil
from pathlib import Path

import pytest

from refloat.protocol.file_trees import list_tree
from refloat.protocol.internal import Upload
from refloat_executor.storage import owners, stable_copy, uploads
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.store import RemoteStore, Store

FULL = OSError(errno.ENOSPC, "No space left on device")


def fail_after(monkeypatch, owner, name):
    """Makes a function do its work, and then raise as a full disk does."""
    function = getattr(owner, name)

    def failing(*arguments, **options):
        function(*arguments, **options)
        raise FULL

    monkeypatch.setattr(owner, name, failing)


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/weights").write_text("w" * 1000)
    return tmp_path / "data"


@pytest.fixture(params=["local", "fsspec"])
def store(request, tmp_path):
    root = tmp_path / "store"
    return Store(root) if request.param == "local" else RemoteStore(f"local://{root}")


@pytest.mark.parametrize("step", ["put_file", "publish"])
def test_an_output(store, data, tmp_path, monkeypatch, step):
    if isinstance(store, RemoteStore):  # In a bucket, a folder ends with its last file.
        names = store.names
        monkeypatch.setattr(store, "names", lambda k: [] if k.endswith(".drafts") else names(k))
    fail_after(monkeypatch, store, step)
    with pytest.raises(OSError, match="No space"):
        ContentStore(store).put(list_tree({"out": data}), "default/run")
    assert used(tmp_path / "store") == 0


def test_content_that_another_run_may_be_storing_stays(data, tmp_path, monkeypatch):
    content = ContentStore(store := Store(tmp_path / "store"))
    digest = content.put(list_tree({"out": data}), "default/other")
    store.remove(owners.listing_key(digest))
    fail_after(monkeypatch, store, "publish")
    with pytest.raises(OSError, match="No space"):
        content.put(list_tree({"out": data}), "default/run")
    assert used(tmp_path / "store") == 1000


def test_a_log_or_a_small_record(data, tmp_path, monkeypatch):
    store = Store(tmp_path / "store")
    fail_after(monkeypatch, shutil, "move")
    fail_after(monkeypatch, Path, "write_bytes")
    for save in (lambda: store.put_path(data / "weights", "log"), lambda: store.write("a", b"a")):
        with pytest.raises(OSError, match="No space"):
            save()
    assert used(tmp_path / "store") == 0


def test_the_copy_of_a_checkpoint(data, tmp_path, monkeypatch):
    fail_after(monkeypatch, shutil, "copyfile")
    with pytest.raises(OSError, match="No space"):
        stable_copy.save_stable_copy(data, tmp_path / "scratch", Store(tmp_path / "store"), "k", "")
    assert not (tmp_path / "scratch").exists()


def test_an_upload(tmp_path, monkeypatch):
    fail_after(monkeypatch, Path, "chmod")
    upload = Upload(id="a" * 16, pieces=[{"name": "file", "data": b"data"}])
    with pytest.raises(OSError, match="No space"):
        uploads.receive(upload, ContentStore(Store(tmp_path / "store")), tmp_path / "home")
    assert used(tmp_path / "home") == 0

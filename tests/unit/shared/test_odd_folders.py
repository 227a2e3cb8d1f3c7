"""Folders that are very deep, or whose links multiply, are refused before they are walked."""

import subprocess

import pytest

from refloat.client import codebase_files
from refloat.client.codebase_files import CodebaseFiles
from refloat.common.errors import Refused
from refloat.common.problems import Invalid
from refloat.protocol.file_trees import MAX_DEPTH, list_tree
from refloat_executor.storage import disk
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.store import Store


def two_links_to_itself(folder):
    for name in "ab":
        (folder / name).symlink_to(".")


def links_that_double(folder):
    """No link leads back up, and yet there are 2 ** 40 paths."""
    for level in range(41):
        (folder / str(level)).mkdir()
        for name in "ab" if level < 40 else "":
            (folder / str(level) / name).symlink_to(f"../{level + 1}")


def nested(folder, depth=1200):
    subprocess.run(["mkdir", "-p", folder / ("d/" * depth)], check=True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    yield tmp_path / "out"
    disk.discard(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("make", "phrase"),
    [(two_links_to_itself, "around it"), (links_that_double, "paths"), (nested, "folders deep")],
)
@pytest.mark.slow
def test_it_is_refused_as_an_artifact_and_under_files(folder, make, phrase, monkeypatch):
    monkeypatch.setattr(codebase_files, "_ignored_by_git", lambda _: [])
    make(folder)
    with pytest.raises(Invalid, match=phrase):
        list_tree({"out": folder})
    with pytest.raises(Refused, match=phrase):
        list(CodebaseFiles(folder.parent).select(["out"]))


def test_the_deepest_artifact_can_be_stored_fetched_and_removed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda _: None)
    nested(folder, MAX_DEPTH - 1)
    (folder / ("d/" * (MAX_DEPTH - 1)) / "file").write_text("data")
    content = ContentStore(Store(tmp_path / "store"))
    content.fetch(content.put(list_tree({"out": folder}), "default/run"), tmp_path / "copy")
    assert (tmp_path / "copy/out" / ("d/" * (MAX_DEPTH - 1)) / "file").read_text() == "data"
    content.store.remove("default")

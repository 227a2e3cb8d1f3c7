"""Copying a folder that a task is still writing to."""

import shutil

from refloat_executor.storage import stable_copy
from refloat_executor.storage.store import Store


def test_a_folder_that_changes_while_it_is_copied_is_copied_again(tmp_path, monkeypatch):
    folder, real_copy = tmp_path / "folder", shutil.copytree
    folder.mkdir()
    (folder / "weights").write_text("half")

    def copy_while_the_task_writes(source, target, **options):
        real_copy(source, target, **options)
        if (folder / "weights").read_text() == "half":
            (folder / "weights").write_text("whole")

    monkeypatch.setattr(shutil, "copytree", copy_while_the_task_writes)
    stable_copy.save_stable_copy(folder, tmp_path / "scratch", Store(tmp_path / "store"), "key", "")
    assert (tmp_path / "store/key/weights").read_text() == "whole"

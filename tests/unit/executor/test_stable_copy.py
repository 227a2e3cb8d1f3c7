"""Copying a folder that a task is still writing to."""

import io
import os
import shutil
import subprocess
import sys

import pytest

from refloat_executor.backends.kubernetes.pods.manifest import ROOT
from refloat_executor.backends.kubernetes.transfer import checkpoint_script
from refloat_executor.storage import stable_copy
from refloat_executor.storage.archives import extract
from refloat_executor.storage.store import RemoteStore, Store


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


def save_by_relay(root, during):
    """Runs the helper's script, and calls `during` while it is sending. Returns what it sent."""
    script = checkpoint_script.SEND.replace(ROOT, str(root), 1)
    shell = ["busybox", "sh"] if shutil.which("busybox") else ["bash"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*shell, "-c", script], bufsize=0, **pipes) as helper:
        helper.stdout.read(checkpoint_script.FINGERPRINT_BYTES)
        during()
        stream, errors = helper.communicate()
    if helper.returncode:
        raise TimeoutError(errors.decode())
    extract(io.BytesIO(stream), root / "store", "checkpoint")
    return root / "store/checkpoint"


def save_directly(root, during):
    class Bucket(RemoteStore):
        def put_path(self, path, key):
            during()
            super().put_path(path, key)

    folder, scratch = root / "checkpoint", root / "scratch/checkpoint"
    store = Bucket(f"local://{root}/store")
    stable_copy.save_stable_copy(folder, scratch, store, "checkpoint", "", in_place=True)
    return root / "store/checkpoint"


LARGE = b"old " * (stable_copy.LARGEST_COPIED // 4 + 1)
ODD_NAME = "shards/.a b*\n$(c)"
in_a_pod = pytest.mark.skipif(sys.platform != "linux", reason="a pod has /proc")


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "scratch").mkdir()
    (folder := tmp_path / "checkpoint").joinpath("shards").mkdir(parents=True)
    for name in ("weights", ODD_NAME):
        (folder / name).write_bytes(LARGE)
    (folder / "step").write_text("1")
    (folder / "latest").symlink_to("weights")
    return folder


@in_a_pod
@pytest.mark.parametrize("save", [save_by_relay, save_directly])
def test_a_pod_saves_one_moment_without_copying_large_files(checkpoint, tmp_path, save):
    def write_the_next_checkpoint():
        assert sum(path.lstat().st_size for path in (tmp_path / "scratch").rglob("*")) < 100_000
        (checkpoint / "new").write_text("new")
        (checkpoint / "new").replace(checkpoint / "weights")
        (checkpoint / ODD_NAME).unlink()
        (checkpoint / "step").write_text("2")

    saved = save(tmp_path, write_the_next_checkpoint)
    stable_copy.restore_links(saved)
    assert (saved / "step").read_text() == "1"
    assert [(saved / name).read_bytes() == LARGE for name in ("latest", ODD_NAME)] == [True, True]
    assert not list((tmp_path / "scratch").iterdir())


@in_a_pod
@pytest.mark.parametrize("save", [save_by_relay, save_directly])
def test_a_write_into_a_large_file_voids_the_save(checkpoint, tmp_path, save):
    def overwrite():
        with (checkpoint / "weights").open("r+b") as file:
            file.write(b"new ")

    os.utime(checkpoint / "weights", (0, 0))
    with pytest.raises(TimeoutError, match="written to while it was saved"):
        save(tmp_path, overwrite)

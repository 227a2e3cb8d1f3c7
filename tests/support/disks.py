"""Small disks that a test can really fill, or cut the power of."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def small_disk(folder, mebibytes):
    """Mounts a tmpfs at `folder`. That needs root, so outside CI the test is skipped without it."""
    folder.mkdir()
    _mount("-t", "tmpfs", "-o", f"size={mebibytes}m,mode=700", "tmpfs", folder)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def _mount(*arguments):
    mounted = subprocess.run(["mount", *arguments], capture_output=True, text=True)
    if mounted.returncode and not os.environ.get("CI"):
        pytest.skip(f"cannot mount a small disk: {mounted.stderr}")
    assert mounted.returncode == 0, mounted.stderr


@contextmanager
def losable_disk(folder, mebibytes):
    """Mounts an ext4 file system at `folder`, and yields a function that cuts its power.

    The file system lives in an image file. What the kernel has only cached is not in that file yet,
    so a copy of the file is what a disk would hold after a power cut. The function mounts such a
    copy in place of the original. This does not model a drive that tears or reorders its writes.
    """
    folder.mkdir()
    with small_disk(folder.with_suffix(".images"), 2 * mebibytes + 1) as images:
        image, copy = images / "image", images / "copy"

        def mount():
            # By default ext4 also commits by itself every 5 s, which would hide a missing sync.
            _mount("-o", "loop,commit=600", image, folder)

        def cut_power():
            subprocess.run(["cp", "--sparse=always", image, copy], check=True)
            subprocess.run(["umount", "--lazy", folder], check=True)
            copy.replace(image)
            mount()

        subprocess.run(
            ["mkfs.ext4", "-q", "-m0", "-b4096", image, f"{mebibytes}M"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        mount()
        try:
            yield cut_power
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    """Takes every free byte of the disk, and returns the file that has them."""
    with (disk / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    return disk / "filler"


def sync(disk):
    """Makes all that is on the disk survive a power cut."""
    subprocess.run(["sync", "--file-system", disk], check=True)

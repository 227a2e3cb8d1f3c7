"""Small disks that a test can really fill."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def small_disk(folder, mebibytes):
    """Mounts a tmpfs at `folder`. That needs root, so outside CI the test is skipped without it."""
    folder.mkdir()
    argv = ["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m,mode=700", "tmpfs", folder]
    mounted = subprocess.run(argv, capture_output=True, text=True)
    if mounted.returncode and not os.environ.get("CI"):
        pytest.skip(f"cannot mount a small disk: {mounted.stderr}")
    assert mounted.returncode == 0, mounted.stderr
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    """Takes every free byte of the disk, and returns the file that has them."""
    with (disk / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    return disk / "filler"

"""Checks an executor's disks and its store, for discovery and for `refloat doctor`.

Every function does blocking I/O.
"""

import math
import os
import secrets
from pathlib import Path
from typing import Final, NamedTuple

from refloat.bus.discovery import Finding
from refloat.common import limits
from refloat.config.settings import Settings
from refloat_executor.storage.store import Store

_FULL_BELOW: Final = 16 * limits.MIB
"""More than embedded mode frees for its server on a full disk, so that tasks leave that alone."""
_FULL_BELOW_FILES: Final = 256


class Room(NamedTuple):
    """What a disk can still take. It is full when it runs out of either."""

    bytes: int
    files: float
    """Its free inodes. Some file systems have no limit on them."""

    @property
    def is_out_of_files(self) -> bool:
        return self.files < _FULL_BELOW_FILES


def room(folder: Path) -> Room:
    """The room on the disk that has `folder`, or that would have it."""
    try:
        disk = os.statvfs(folder)
    except (FileNotFoundError, NotADirectoryError):
        return room(folder.parent)
    return Room(disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else math.inf)


def is_full(folder: Path, settings: Settings) -> bool:
    """Whether the disk of `folder` has too little room for any task to run."""
    left = room(folder)
    return left.bytes < min(_FULL_BELOW, settings.min_free) or left.is_out_of_files


def full_message(folder: Path) -> str:
    """It names inodes, because a disk that has run out of them does not look full to `df`."""
    detail = ": it has no inodes left" if room(folder).is_out_of_files else ""
    return f"the disk of {folder} is full{detail}"


def low_space_message(home: Path, store: Store, wanted: int) -> str:
    """A message if the home or a local store has fewer than `wanted` bytes free, or else ""."""
    for folder in filter(None, (home, store.local_path(""))):
        if (free := room(folder).bytes) < wanted:
            return (
                f"an executor has {free // limits.MIB} MiB left in {folder}, less than "
                f"REFLOAT_MIN_FREE"
            )
    return ""


def unwritable_message(store: Store) -> str:
    """A message if the store is a local folder that the executor cannot write, or else ""."""
    if (folder := store.local_path("")) is None:
        return ""
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return "" if os.access(existing, os.W_OK) else f"an executor cannot write to the store {folder}"


def check_store(store: Store) -> Finding:
    """Test the store by writing, reading and removing a small file."""
    key, data = f"checkup-{secrets.token_hex(4)}", secrets.token_bytes(16)
    try:
        store.write(key, data)
        intact = store.read(key, 0, 100) == data
        store.remove(key)
    except Exception as error:  # Each fsspec driver raises its own error types.
        fix = "Check REFLOAT_STORE, and the executor's right to write there."
        return Finding(part="store", ok=False, message=f"cannot use {store.url}: {error}", fix=fix)
    result = "can be written and read" if intact else "gave back something else than was written"
    return Finding(part="store", ok=intact, message=f"{store.url} {result}")

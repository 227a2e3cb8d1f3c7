"""Takes a consistent copy of a checkpoint folder while its task may be writing to it.

The folder's fingerprint, made from its files' names, sizes, times and inodes, is taken before and
after the copy. If the two differ, the copy is made again. All I/O here is blocking.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from refloat.protocol.file_trees import LINK_SUFFIX
from refloat_executor.storage import disk
from refloat_executor.storage.store import Store

TRIES: Final = 10
"""How many copies are tried before a save fails."""
PAUSE: Final = 0.1
"""Seconds between two tries."""


def save_stable_copy(folder: Path, scratch: Path, store: Store, key: str, last: str) -> str:
    """Store a consistent copy of `folder` under `key`, and return its fingerprint.

    Nothing is stored if the fingerprint is `last`. The copy is made in `scratch`. Raises
    TimeoutError if no try gives such a copy.
    """
    try:
        return _save(folder, scratch, store, key, last)
    finally:
        disk.discard(scratch)  # Half a copy would keep a full disk full.


def _save(folder: Path, scratch: Path, store: Store, key: str, last: str) -> str:
    reason = "the folder kept changing while it was copied"
    for _ in range(TRIES):
        disk.discard(scratch)
        is_consistent = False
        with suppress(FileNotFoundError):  # The task renamed a file during the copy.
            if (before := _fingerprint(folder)) == last:
                return last
            try:
                shutil.copytree(folder, scratch, symlinks=True)
                is_consistent = _fingerprint(folder) == before
            except shutil.Error as error:
                if _fingerprint(folder) == before:  # It has another cause, such as a full disk.
                    _, _, reason = error.args[0][0]
        if is_consistent:
            # The store holds no links, so each becomes a file with the link's target.
            for link in [path for path in scratch.rglob("*") if path.is_symlink()]:
                link.with_name(link.name + LINK_SUFFIX).write_bytes(os.fsencode(link.readlink()))
                link.unlink()
            store.put_path(scratch, key)
            return before
        time.sleep(PAUSE)
    raise TimeoutError(reason)


def restore_links(folder: Path) -> None:
    """Turn the files that stand for links in a fetched checkpoint back into links."""
    for link_file in list(folder.rglob(f"*{LINK_SUFFIX}")):
        link_file.with_name(link_file.name.removesuffix(LINK_SUFFIX)).symlink_to(
            os.fsdecode(link_file.read_bytes())
        )
        link_file.unlink()


def _fingerprint(folder: Path) -> str:
    stats = [(str(path), path.lstat()) for path in sorted(folder.rglob("*"))]
    listing = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ino) for name, stat in stats]
    return hashlib.sha256(repr(listing).encode()).hexdigest()

"""Copies a folder that a task may be writing to. It blocks."""

import hashlib
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from refloat_executor.store import Store, check_links, copy

TRIES: Final = 10
PAUSE: Final = 0.1


def save_snapshot(
    folder: Path, scratch: Path, store: Store, key: str, last: str, within: Path | None = None
) -> str:
    """Store `folder` as it was at one moment, unless its fingerprint is `last`. Gives that."""
    for _ in range(TRIES):
        shutil.rmtree(scratch, ignore_errors=True)
        whole = False
        with suppress(FileNotFoundError, shutil.Error):  # A file was renamed under our hands.
            if (before := _fingerprint(folder)) == last:
                return last
            check_links(folder, within)
            copy(folder, scratch)
            whole = _fingerprint(folder) == before
        if whole:
            store.take(scratch, key)
            return before
        time.sleep(PAUSE)
    raise TimeoutError("the folder kept changing while it was copied")


def _fingerprint(folder: Path) -> str:
    stats = [(str(path), path.lstat()) for path in sorted(folder.rglob("*"))]
    listing = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ino) for name, stat in stats]
    return hashlib.sha256(repr(listing).encode()).hexdigest()

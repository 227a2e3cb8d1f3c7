"""Takes a consistent copy of a checkpoint folder while its task may be writing to it.

The folder's fingerprint, made from its files' names, sizes, times and inodes, is taken before and
after the copy. If the two differ, the copy is made again. All I/O here is blocking.

In a pod, a whole copy would double what the task uses of its disk. So there only small files are
copied. The others are held open, and the copy has a link to each one's descriptor. The task may
then replace or remove such a file while it is being stored. A write into one voids the save.
"""

import hashlib
import os
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Final

from refloat.common import limits
from refloat.protocol.file_trees import LINK_SUFFIX
from refloat_executor.storage import disk
from refloat_executor.storage.store import Store

TRIES: Final = 10
"""How many copies are tried before a save fails."""
PAUSE: Final = 0.1
"""Seconds between two tries."""
LARGEST_COPIED: Final = 16 * limits.MIB
COPIED_BYTES: Final = 64 * limits.MIB
"""The most that is copied inside a pod, of files that are no larger than `LARGEST_COPIED`."""
KEPT_CHANGING: Final = "the folder kept changing while it was copied"
REWRITTEN: Final = "a file was written to while it was saved. Write a new file, and then rename it"


class _HeldFiles(ExitStack):
    """Copies small files, and holds the others open until it is closed. It needs Linux's /proc."""

    def __init__(self) -> None:
        super().__init__()
        self._room = COPIED_BYTES
        self.stamps: dict[Path, tuple[int, int]] = {}
        """The size and the time of each file that is held, by the path of the link to it."""

    def add(self, source: str, target: str) -> None:
        path = Path(source)
        if not path.is_file() or (size := path.stat().st_size) <= min(LARGEST_COPIED, self._room):
            self._room -= Path(shutil.copy2(source, target)).stat().st_size
            return
        descriptor = os.open(source, os.O_RDONLY)
        self.callback(os.close, descriptor)
        Path(target).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
        self.stamps[Path(target)] = (size, os.fstat(descriptor).st_mtime_ns)

    def are_unchanged(self) -> bool:
        now = (link.stat() for link in self.stamps)
        return [(each.st_size, each.st_mtime_ns) for each in now] == list(self.stamps.values())


def save_stable_copy(
    folder: Path, scratch: Path, store: Store, key: str, last: str, *, in_place: bool = False
) -> str:
    """Store a consistent copy of `folder` under `key`, and return its fingerprint.

    Nothing is stored if the fingerprint is `last`. The copy is made in `scratch`, except that with
    `in_place` a remote store reads large files where they are. Raises TimeoutError if the task's
    writes allow no such copy. The caller must then remove what is under `key`.
    """
    try:
        return _save(folder, scratch, store, key, last, in_place)
    finally:
        disk.discard(scratch)  # Half a copy would keep a full disk full.


def _save(folder: Path, scratch: Path, store: Store, key: str, last: str, in_place: bool) -> str:
    reason = KEPT_CHANGING
    for _ in range(TRIES):
        disk.discard(scratch)
        with _HeldFiles() as held:
            is_consistent = False
            with suppress(FileNotFoundError):  # The task renamed a file during the copy.
                if (before := _fingerprint(folder)) == last:
                    return last
                try:
                    copy = held.add if in_place else shutil.copy2
                    shutil.copytree(folder, scratch, symlinks=True, copy_function=copy)
                    is_consistent = _fingerprint(folder) == before
                except shutil.Error as error:
                    if _fingerprint(folder) == before:  # It has another cause, such as a full disk.
                        _, _, reason = error.args[0][0]
            if is_consistent:
                links = {path for path in scratch.rglob("*") if path.is_symlink()}
                _replace_by_files(links - held.stamps.keys())
                store.put_path(scratch, key)
                if not held.are_unchanged():
                    raise TimeoutError(REWRITTEN)
                return before
        time.sleep(PAUSE)
    raise TimeoutError(reason)


def _replace_by_files(links: set[Path]) -> None:
    """The store holds no links, so each becomes a file with the link's target."""
    for link in links:
        link.with_name(link.name + LINK_SUFFIX).write_bytes(os.fsencode(link.readlink()))
        link.unlink()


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

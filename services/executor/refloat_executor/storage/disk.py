"""Operations on local files: copies that are hashed on their way, durable writes, and removal.

Every function does blocking I/O. A digest is a SHA-256 in hexadecimal.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import IO, Final

from refloat.common import limits

_PIECE: Final = limits.MIB
_FICLONE: Final = 0x40049409
"""Linux's ioctl for a reflink, a copy-on-write clone. `fcntl` names it only from Python 3.12."""


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def copy_stream(reader: IO[bytes], writer: IO[bytes]) -> str:
    """Copy a stream, and return the digest of what was copied."""
    hasher = hashlib.sha256()
    while piece := reader.read(_PIECE):
        hasher.update(piece)
        writer.write(piece)
    return hasher.hexdigest()


def copy_file(source: Path, target: Path) -> str:
    """Copy a file, as a reflink if the file system can. Returns the digest of the copy."""
    with source.open("rb") as reader, target.open("wb") as writer:
        try:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
        except OSError:
            return copy_stream(reader, writer)
    return hash_file(target)


def stamp(status: os.stat_result) -> str:
    """A text that changes whenever the file is written.

    It includes the ctime, which unlike the mtime no program can set back.
    """
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def is_settled(status: os.stat_result, now: float) -> bool:
    """Whether the file was last changed long enough ago for its stamp to be trusted.

    File times are coarse, so a file that was just written could change again and keep its stamp.
    """
    return now - status.st_ctime > 2


def sync(path: Path) -> None:
    """Wait until a file's data, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its missing parents, so that they are still there after a power cut."""
    missing = []
    while not folder.is_dir():
        missing.append(folder)
        folder = folder.parent
    for each in reversed(missing):
        with suppress(FileExistsError):
            each.mkdir()
    for each in missing:
        sync(each.parent)


def discard(folder: Path) -> None:
    """Remove as much of a folder as can be removed, however deep a task has made it."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except RecursionError:  # Before Python 3.13, `rmtree` calls itself for each level.
        subprocess.run(["rm", "-rf", "--", folder], stderr=subprocess.DEVNULL, check=False)


def read_piece(path: Path, offset: int, size: int) -> bytes:
    """Read up to `size` bytes from `offset`. The result is empty beyond the end of the file."""
    with path.open("rb") as stream:
        # A file system may refuse to seek far beyond the end.
        stream.seek(min(offset, stream.seek(0, os.SEEK_END)))
        return stream.read(size)

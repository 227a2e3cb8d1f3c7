"""Local files: copies that are hashed on their way, and writes that survive a power cut.

Every function blocks.
"""

import fcntl
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Final

from refloat.common import limits

_PIECE: Final = limits.MIB
_FICLONE: Final = 0x40049409
"""Linux's request for a reflink. Python names it only from 3.12 on."""


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def copy_stream(reader: IO[bytes], writer: IO[bytes]) -> str:
    """Gives the digest of what was copied."""
    hasher = hashlib.sha256()
    while piece := reader.read(_PIECE):
        hasher.update(piece)
        writer.write(piece)
    return hasher.hexdigest()


def copy_file(source: Path, target: Path) -> str:
    """Copy by a reflink where the file system has them. Gives the digest of the copy."""
    with source.open("rb") as reader, target.open("wb") as writer:
        try:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
        except OSError:
            return copy_stream(reader, writer)
    return hash_file(target)


def stamp(path: Path) -> str:
    """It changes whenever the file is written, and no program can set it back."""
    stat = path.stat()
    return f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"


def is_settled(path: Path, now: float) -> bool:
    """False for a file that was written so lately that it could change again and keep its stamp."""
    return now - path.stat().st_ctime > 2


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


def read_piece(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(min(offset, stream.seek(0, os.SEEK_END)))  # A file system may refuse more.
        return stream.read(size)

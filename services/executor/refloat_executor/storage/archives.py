"""Writes and reads the tar streams in which files travel to and from pods.

Both directions work a piece at a time, so memory use does not grow with the size of the files. Each
file is hashed on its way.
"""

import asyncio
import hashlib
import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Final

from refloat.common import limits
from refloat.common.problems import Invalid, quote
from refloat.protocol import tar
from refloat.protocol.bundles import inner_path
from refloat.protocol.file_trees import Tree, check_depth
from refloat.protocol.internal import Member
from refloat_executor.storage.disk import copy_stream, discard

BLOCK: Final = 64 * limits.KIB
"""An archive is padded to a multiple of this, so that `dd` in a pod can read an exact length."""
_PIECE: Final = 512 * limits.KIB


class Archive:
    """A tar stream of local files under new names. Its length, `blocks`, is known in advance."""

    def __init__(self, tree: Tree) -> None:
        # Everyone may write to the files, because the task may run as any user and they are its own
        # copy.
        self._entries = [(tar.header(each, each.name, umask=0), each, path) for each, path in tree]
        self.length = len(tar.END_OF_ARCHIVE) + sum(
            len(header) + (member.size or 0) + len(tar.padding(member))
            for header, member, _ in self._entries
        )
        self.blocks = self.length // BLOCK + 1
        self.damaged: Member | None = None
        """A file that was missing or did not match its digest. No entry follows that file."""

    def pieces(self) -> Iterator[bytes]:
        """Yield the stream, padded with zeros to its full length even if a file is damaged."""
        pending = bytearray()
        left = self.blocks * BLOCK
        for header, member, path in self._entries:
            pending += header
            if not member.is_file:
                continue
            hasher, unread = hashlib.sha256(), member.size or 0
            with suppress(FileNotFoundError), path.open("rb") as stream:
                while piece := stream.read(min(_PIECE, unread)):
                    hasher.update(piece)
                    pending += piece
                    unread -= len(piece)
                    if len(pending) >= _PIECE:
                        left -= len(pending)
                        yield bytes(pending)
                        pending.clear()
            if unread or member.digest not in ("", hasher.hexdigest()):
                self.damaged = member
                break
            pending += tar.padding(member)
        left -= len(pending)
        if pending:
            yield bytes(pending)
        for start in range(0, left, _PIECE):
            yield bytes(min(_PIECE, left - start))


class Unpacker:
    """Unpacks an archive into `folder` as it arrives, so that the disk holds its files only once.

    Call `feed` with each piece, and then `finish`, or else `abandon`.
    """

    def __init__(self, folder: Path) -> None:
        reading, writing = os.pipe()
        self._pipe, self._pending = os.fdopen(writing, "wb"), bytearray()
        self._unpacking = asyncio.create_task(asyncio.to_thread(self._unpack, reading, folder))

    async def feed(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= limits.MIB:  # A thread for each piece would be slow.
            piece, self._pending = self._pending, bytearray()
            await asyncio.to_thread(self._pipe.write, piece)

    async def finish(self) -> dict[Path, str]:
        """Returns or raises as `extract` does."""
        await asyncio.to_thread(self._close)
        return await asyncio.shield(self._unpacking)

    async def abandon(self) -> None:
        """Wait until nothing writes to the folder any more."""
        with suppress(Exception):
            await self.finish()

    def _close(self) -> None:
        if not self._pipe.closed:
            with self._pipe:
                self._pipe.write(self._pending)

    @staticmethod
    def _unpack(reading: int, folder: Path) -> dict[Path, str]:
        with os.fdopen(reading, "rb") as stream:
            try:
                discard(folder)
                return extract(stream, folder.parent, folder.name)
            finally:
                while stream.read(_PIECE):  # The writer would block on a pipe that nobody reads.
                    pass


def extract(stream: IO[bytes], folder: Path, top: str) -> dict[Path, str]:
    """Unpack an archive whose entries are all in `top`, into `folder`.

    No link is created, so no entry can be written outside `folder`/`top`. Returns the digest of
    each file, so that storing it need not read it again. Raises tarfile.TarError if the archive is
    truncated.
    """
    digests: dict[Path, str] = {}
    folder = folder.resolve()

    def inside(name: str) -> Path:
        if (inner_path(name) or "").partition("/")[0] != top:
            raise Invalid(f"the entry {quote(name)} leads out of its folder")
        check_depth(name.partition("/")[2])
        return folder / name

    with tarfile.open(fileobj=stream, mode="r|", bufsize=BLOCK) as archive:
        while entry := archive.next():
            path = inside(entry.name)
            (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if entry.islnk():
                digests.pop(path, None)
                shutil.copy(inside(entry.linkname), path)
            elif entry.isfile() and (content := archive.extractfile(entry)):
                with path.open("wb") as target:
                    digests[path] = copy_stream(content, target)
                path.chmod(0o755 if entry.mode & 0o100 else 0o644)
                os.utime(path, (entry.mtime, entry.mtime))
            elif not entry.isdir():
                fix = "An output holds only files and folders, or links to them."
                raise Invalid(f"{quote(entry.name)} is a special file", fix)
        # tarfile accepts an archive that is truncated between two entries, so look for the end
        # mark. It has read the first of the mark's two blocks.
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
    return digests

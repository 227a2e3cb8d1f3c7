"""Tar streams, written and read a piece at a time so that memory stays flat."""

import os
import shutil
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Final

from refloat import limits
from refloat.bundles import inner_path
from refloat.problems import Invalid, quote
from refloat_executor.store import members

BLOCK: Final = 64 * limits.KIB
_PIECE: Final = 512 * limits.KIB


class Archive:
    """A tar of local paths under new names. Its length, in whole BLOCKs, is known beforehand."""

    def __init__(self, sources: Mapping[str, Path]) -> None:
        self._entries: list[tuple[bytes, Path, int]] = []
        for place, source in sources.items():
            for member in members(source):
                if "/" not in place and not member.name:
                    continue  # A mount point, which is there already and not the helper's own.
                info = tarfile.TarInfo(f"{place}/{member.name}".rstrip("/"))
                info.type = tarfile.DIRTYPE if member.size is None else tarfile.REGTYPE
                info.size, info.mtime = member.size or 0, int(member.modified)
                # The task may run as any user, and the copy is its own.
                info.mode = 0o777 if member.executable else 0o666
                header = info.tobuf(tarfile.GNU_FORMAT, errors="surrogateescape")
                self._entries.append((header, source / member.name, info.size))
        self._content = sum(len(head) + size + -size % 512 for head, _, size in self._entries)
        self.blocks = (self._content + 1024) // BLOCK + 1

    def pieces(self) -> Iterator[bytes]:
        pending = bytearray()
        for header, path, size in self._entries:
            pending += header
            if size:
                with path.open("rb") as stream:
                    while piece := stream.read(_PIECE):
                        pending += piece
                        if len(pending) >= _PIECE:
                            yield bytes(pending)
                            pending.clear()
            pending += bytes(-size % 512)
        yield bytes(pending) + bytes(self.blocks * BLOCK - self._content)


def extract(stream: IO[bytes], folder: Path, top: str) -> None:
    """Unpack files and folders into `folder`/`top`. No link is made, so none can lead out of it.

    Raises tarfile.TarError if the archive is not whole.
    """

    def inside(name: str) -> Path:
        if (inner_path(name) or "").partition("/")[0] != top:
            raise Invalid(f"the entry {quote(name)} leads out of its folder")
        return folder / name

    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while entry := archive.next():
            path = inside(entry.name)
            (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if entry.islnk():
                shutil.copy(inside(entry.linkname), path)
            elif entry.isfile() and (content := archive.extractfile(entry)):
                with path.open("wb") as target:
                    shutil.copyfileobj(content, target, BLOCK)
                path.chmod(0o755 if entry.mode & 0o100 else 0o644)
                os.utime(path, (entry.mtime, entry.mtime))
            elif not entry.isdir():
                fix = "An output holds only files and folders, or links to them."
                raise Invalid(f"{quote(entry.name)} is a special file", fix)
        # tarfile takes an archive that stops between two entries for a whole one.
        stream.seek(archive.offset)
        if stream.read(1024) != bytes(1024):
            raise tarfile.ReadError("it has no end mark")

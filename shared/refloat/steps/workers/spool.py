"""An attempt's log in a worker pod, from which any executor can read it.

It is kept as files that are named after their offsets, so that the pod's helper can send it too if
the agent dies. As with the kubelet's logs, only the latest files are kept.
"""

from __future__ import annotations

import os

_FILE_BYTES = 16 << 20
_FILES = 4
_PIECE = 1 << 18


class Spool:
    def __init__(self, folder: str) -> None:
        self._folder, self.size = folder, 0
        self._starts: list[int] = []

    def write(self, data: bytes) -> None:
        if not self._starts or self.size - self._starts[-1] >= _FILE_BYTES:
            self._starts.append(self.size)
            if len(self._starts) > _FILES:
                os.unlink(self._path(self._starts.pop(0)))
        with open(self._path(self._starts[-1]), "ab") as stream:
            stream.write(data)
        self.size += len(data)

    def read(self, offset: int) -> tuple[int, bytes]:
        """A piece and where it begins, which is later than `offset` if that is no longer kept."""
        offset = max(offset, self._starts[0])
        start = max(each for each in self._starts if each <= offset)
        with open(self._path(start), "rb") as stream:
            stream.seek(offset - start)
            return offset, stream.read(_PIECE)

    def _path(self, start: int) -> str:
        return os.path.join(self._folder, f"{start:015}")

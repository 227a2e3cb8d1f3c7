"""An attempt's log in a worker pod, from which any executor can read it.

It is kept as files that are named after their offsets, so that the pod's helper can send it too if
the agent dies. Like the log in the store, a very long one keeps its start and its end.
"""

from __future__ import annotations

import os

_FILE_BYTES = 16 << 20
_FIRST_FILES = 4
"""They hold as much of a log's start as the store does."""
_LATEST_FILES = 3
_PIECE = 1 << 18


class Spool:
    def __init__(self, folder: str) -> None:
        self._folder, self.size = folder, 0
        self._files: dict[int, int] = {}
        """Where each file ends, by where it begins."""

    def write(self, data: bytes) -> None:
        start = max(self._files, default=0)
        if self.size - start >= _FILE_BYTES:
            start = self.size
            if len(self._files) == _FIRST_FILES + _LATEST_FILES:
                del self._files[dropped := sorted(self._files)[_FIRST_FILES]]
                os.unlink(self._path(dropped))
        with open(self._path(start), "ab") as stream:
            stream.write(data)
        self._files[start] = self.size = self.size + len(data)

    def read(self, offset: int) -> tuple[int, bytes]:
        """A piece and where it begins, which is later than `offset` if that is no longer kept."""
        start = min(start for start, end in self._files.items() if end > offset)
        with open(self._path(start), "rb") as stream:
            stream.seek((offset := max(offset, start)) - start)
            return offset, stream.read(_PIECE)

    def _path(self, start: int) -> str:
        return os.path.join(self._folder, str(start))

"""Writes an attempt's log so that its size is bounded, however much the task prints.

The log's file only ever grows, because those who follow it read on from an offset. It gets the
start of the output as it comes. Past that it gets an excerpt now and then, to show how far the task
is, while the latest output takes turns in two files beside it. `complete_log` appends the end from
those. It needs only the files, so it also works for an attempt whose executor has died.

All I/O here is blocking.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Final

from refloat.common import limits

START_BYTES: Final = 64 * limits.MIB
END_BYTES: Final = 4 * limits.MIB
_LATEST_BYTES: Final = 64 * limits.KIB
_EXCERPT_BYTES: Final = 2000
_EXCERPTS: Final = 8000
"""The most excerpts in a log. The pause between two grows, so that they last for days."""
_OLDER, _NEWER = ".older", ".newer"
"""The suffixes of the two files with the latest output."""
_GAP: Final = ".gap"
"""The suffix of an empty file, which even a full disk takes. It says that `_GAP_NOTE` is owed."""
_GAP_NOTE: Final = b"\nrefloat: a part of this log is lost here, as the disk did not take it.\n"
_LIMIT_NOTE: Final = b"\nrefloat: this log is too long to keep. Excerpts follow, and then its end."
_EXCERPT_NOTE: Final = b"\n[...]\n"
_END_NOTE: Final = b"\nrefloat: the end of this log follows.\n"
SOURCE_GAP_NOTE: Final = (
    b"refloat: lines may be missing here, as Kubernetes no longer serves them.\n"
)
CUT: Final = re.compile(
    b"|".join(re.escape(note.strip()) for note in (_GAP_NOTE, _END_NOTE, SOURCE_GAP_NOTE))
)
"""Finds the places in a log before which something is missing."""


class CappedLog:
    """A log at `path`. The text must be masked already, since a cut may split a secret.

    It starts empty, unless it is given `resume_after`. That is the `latest_beyond_limit` of the log
    that wrote what the file has. A write never fails, so that a full disk neither hangs the task
    nor hides its metrics.
    """

    def __init__(self, path: Path, resume_after: bytes | None = None) -> None:
        self._path = path
        if is_incomplete(path):  # An earlier executor on this machine had the attempt.
            for suffix in (_OLDER, _NEWER, _GAP):
                path.with_suffix(suffix).unlink(missing_ok=True)
        self._file = path.open("wb" if resume_after is None else "ab", buffering=0)
        self._room = max(START_BYTES - self.size, 0)
        self.latest_beyond_limit = b""
        """The last of what was printed after the start of the log was full."""
        self._newer: BinaryIO | None = None
        self._recent = b""
        """The last of what was printed since the last excerpt."""
        self._excerpts = 0
        self._excerpt_due = 0.0
        self._has_gap = False
        self.write(resume_after or b"")

    @property
    def size(self) -> int:
        return self._file.tell()

    def write(self, data: bytes) -> None:
        start, rest = data[: self._room], data[self._room :]
        try:
            if start:
                self._append(self._file, start)
                self._room -= len(start)
            if rest:
                self.latest_beyond_limit = (self.latest_beyond_limit + rest)[-_LATEST_BYTES:]
                self._append(self._file_for_end(), rest)
                self._write_excerpt(rest)
        except OSError:
            self._has_gap = True
            self._room = max(START_BYTES - self.size, 0) if self._room else 0
            with suppress(OSError):
                self._path.with_suffix(_GAP).touch()

    def close(self) -> None:
        for file in filter(None, (self._file, self._newer)):
            with suppress(OSError):
                file.close()

    def _append(self, file: BinaryIO, data: bytes) -> None:
        if self._has_gap:
            _write_all(file, _GAP_NOTE)
            self._has_gap = False
            self._path.with_suffix(_GAP).unlink(missing_ok=True)
        _write_all(file, data)

    def _file_for_end(self) -> BinaryIO:
        older, newer = self._path.with_suffix(_OLDER), self._path.with_suffix(_NEWER)
        if self._newer and self._newer.tell() >= END_BYTES:
            # A rename that replaces a file would make ext4 write the data to the disk at once.
            older.unlink(missing_ok=True)
            newer.rename(older)
            self._newer.close()
            self._newer = None
        self._newer = self._newer or newer.open("wb", buffering=0)
        return self._newer

    def _write_excerpt(self, data: bytes) -> None:
        self._recent = (self._recent + data[-_EXCERPT_BYTES:])[-_EXCERPT_BYTES:]
        if self._excerpts < _EXCERPTS and (now := time.monotonic()) >= self._excerpt_due:
            note = _EXCERPT_NOTE if self._excerpts else _LIMIT_NOTE + _EXCERPT_NOTE
            _write_all(self._file, note + _whole_lines(self._recent))
            self._recent = b""
            self._excerpts += 1
            self._excerpt_due = now + 1 + self._excerpts / 100


def complete_log(path: Path) -> None:
    """Append to a log the end that `CappedLog` has kept beside it, if it has kept one."""
    parts = [part for suffix in (_OLDER, _NEWER) if (part := path.with_suffix(suffix)).exists()]
    text = _END_NOTE + b"".join(part.read_bytes() for part in parts)[-END_BYTES:] if parts else b""
    if (gap := path.with_suffix(_GAP)).exists():
        parts.append(gap)
        text += _GAP_NOTE
    for part in parts:  # They go first, which makes room on a full disk.
        part.unlink()
    if text:
        with path.open("ab") as file:
            file.write(text)


def is_incomplete(path: Path) -> bool:
    """Whether `complete_log` has anything to do. Every attempt asks, so it makes no `Path`."""
    stem = str(path).removesuffix(path.suffix)
    return any(os.access(stem + suffix, os.F_OK) for suffix in (_OLDER, _NEWER, _GAP))


def _whole_lines(text: bytes) -> bytes:
    """`text` without its first and last lines, which may be parts, unless it has no others."""
    return text.partition(b"\n")[2].rpartition(b"\n")[0] or text.strip(b"\n")


def _write_all(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]

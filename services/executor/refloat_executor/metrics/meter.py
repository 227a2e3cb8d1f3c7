"""The metrics of one attempt, from sources that are read a piece at a time."""

import math
import posixpath
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from refloat.common import limits
from refloat.plan.search import CURVE_POINTS, Collector, Measures, Strategy
from refloat_executor.masking import Mask, MaskedStream
from refloat_executor.metrics.lines import LineReader
from refloat_executor.metrics.tensorboard import read_scalars
from refloat_executor.storage.disk import read_piece

MOUNTED: Final = ".metrics"
"""The folder among the outputs that stands in for one which the collector names absolutely."""
_PIECE: Final = limits.MIB
_QUOTED_BYTES: Final = 2000
_TAIL_BYTES: Final = 64 * limits.KIB
"""It is far more than is quoted, so that a secret in the quote is whole when it is masked."""


def mount_point(collector: Collector | None) -> str | None:
    if collector is None or not (collector.path or "").startswith("/"):
        return None
    path = posixpath.normpath(collector.path or "")
    return path if collector.format == "tensorboard" else posixpath.dirname(path)


def inner_place(collector: Collector) -> str:
    """Where the collector's file or folder is, in the outputs folder."""
    path, mount = posixpath.normpath(collector.path or ""), mount_point(collector)
    return MOUNTED + path.removeprefix(mount) if mount else path


@dataclass
class _Series:
    summary: dict[Strategy, float] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)
    has_gap: bool = False
    """Whether a report could not be read. It may have been the lowest or the highest."""

    def add(self, value: float | None) -> None:
        if value is None:
            self.summary = {}
            self.has_gap = True
            return
        if not math.isfinite(value):  # It has diverged, and its earlier value is not its last.
            self.summary.pop("latest", None)
            return
        low, high = self.summary.get("min", value), self.summary.get("max", value)
        self.summary = {"latest": value, "min": min(low, value), "max": max(high, value)}
        if self.has_gap:
            self.summary = {"latest": value}
        elif len(self.curve) < CURVE_POINTS:
            self.curve.append(value)


class Meter:
    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.offsets: dict[str, int] = defaultdict(int)
        """How much of each source has been read."""
        self._reader = LineReader(collector)
        self._series: dict[tuple[str, bool], _Series] = defaultdict(_Series)
        self._partial: dict[str, bytes] = defaultdict(bytes)
        self._tail = b""

    def take(self, source: str, data: bytes) -> None:
        self.offsets[source] += len(data)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        data = self._partial[source] + data.replace(b"\r", b"\n")
        lines, _, rest = data.rpartition(b"\n")
        self._partial[source] = rest[-_PIECE:]
        self._read(lines)

    def read_local(self, path: Path) -> None:
        """It blocks."""
        if self.collector.format == "tensorboard":
            self._series.clear()
            for name, value in read_scalars(path, self.collector.names):
                self._series[name, True].add(value)
            return
        with suppress(FileNotFoundError, IsADirectoryError):
            while data := read_piece(path, self.offsets[str(path)], _PIECE):
                self.take(str(path), data)

    @property
    def curve(self) -> list[float]:
        return self._series_of(self.collector.names[0]).curve

    def finish(self, mask: Mask) -> Measures:
        for source in list(self._partial):
            self._read(self._partial.pop(source))
        metrics = {
            name: summary
            for name in self.collector.names
            if (summary := self._series_of(name).summary)
        }
        measures = Measures(metrics=metrics, curve=self.curve if self.collector.live else [])
        if "latest" not in metrics.get(self.collector.names[0], {}):
            measures.last_lines = self._last_lines(mask)
        return measures

    def _last_lines(self, mask: Mask) -> str:
        tail, masked = self._tail, bytearray()
        if mask and len(tail) == _TAIL_BYTES:  # Its first line may begin in the middle of a secret.
            tail = tail.replace(b"\r", b"\n").partition(b"\n")[2]
        stream = MaskedStream(mask, masked.extend)
        stream.write(tail)
        stream.close()
        return "\n".join(masked[-_QUOTED_BYTES:].decode(errors="replace").splitlines()[-10:])

    def _series_of(self, name: str) -> _Series:
        return self._series.get((name, True)) or self._series.get((name, False)) or _Series()

    def _read(self, lines: bytes) -> None:
        for name, value, is_certain in self._reader.read(lines.decode(errors="replace")):
            self._series[name, is_certain].add(value)

"""Collects the metrics of one attempt, from a log or from files that are read as they grow.

For each metric, a `Meter` keeps the latest, lowest and highest value, and the curve of its values.
The plan's `Collector` says which metrics to look for, and where.
"""

import math
import posixpath
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Final

from pydantic import Field

from refloat.common import limits
from refloat.common.model import Json, Model
from refloat.common.problems import Invalid
from refloat.plan.manifests import as_pod, at
from refloat.plan.model import Task
from refloat.plan.search import CURVE_POINTS, Collector, Measures, Strategy
from refloat.plan.terms import evaluate
from refloat.protocol.internal import AttemptRequest
from refloat_executor.masking import Mask, MaskedStream
from refloat_executor.metrics.lines import LineReader
from refloat_executor.metrics.tensorboard import read_scalars
from refloat_executor.storage.disk import read_piece

METRICS_FOLDER: Final = ".metrics"
"""The folder among the outputs that stands in for a collector's absolute folder."""
_PIECE: Final = limits.MIB
"""How much of a file is read at once, and the most that is kept of an unfinished line."""
_QUOTED_BYTES: Final = 2000
"""The most of a source's end that is quoted to the user when the objective is missing."""
_TAIL_BYTES: Final = 64 * limits.KIB
"""How much of a source's end is kept for that quote.

It is far more than is quoted, so that a secret at the start of the quote is whole when it is
masked.
"""


def mount_point(collector: Collector | None) -> str | None:
    """The folder that the task must be able to write, if the collector's path is absolute."""
    if collector is None or not (collector.path or "").startswith("/"):
        return None
    path = posixpath.normpath(collector.path or "")
    return path if collector.format == "tensorboard" else posixpath.dirname(path)


def path_in_outputs(collector: Collector) -> str:
    """The path of the collector's file or folder, relative to the outputs folder."""
    path, mount = posixpath.normpath(collector.path or ""), mount_point(collector)
    return METRICS_FOLDER + path.removeprefix(mount) if mount else path


class _Series(Model):
    """The values that were reported for one metric."""

    summary: dict[Strategy, float] = Field(default_factory=dict)
    curve: list[float | None] = Field(default_factory=list)
    has_diverged: bool = False
    """Whether the last report was NaN or infinite."""
    has_gap: bool = False
    """Whether a value was unreadable or lost. The minimum and the maximum are then unknown."""

    def add(self, value: float | None) -> None:
        self.has_diverged = value is not None and not math.isfinite(value)
        if value is None:
            self.summary = {}
            self.has_gap = True
            return
        if not self.has_gap and len(self.curve) < CURVE_POINTS:
            self.curve.append(None if self.has_diverged else value)
        if self.has_diverged:  # Its earlier value must not count as its latest.
            self.summary.pop("latest", None)
            return
        low, high = self.summary.get("min", value), self.summary.get("max", value)
        self.summary = {"latest": value, "min": min(low, value), "max": max(high, value)}
        if self.has_gap:
            self.summary = {"latest": value}


class Readings(Model):
    """All that a meter has found, by the metric's name. It holds numbers, and no text."""

    certain: dict[str, _Series] = Field(default_factory=dict)
    uncertain: dict[str, _Series] = Field(default_factory=dict)
    """The values that may not be reports (see `LineReader.read`)."""
    has_gap: bool = False
    """Whether some of the text could not be read."""

    def add(self, name: str, value: float | None, is_certain: bool) -> None:
        series = self.certain if is_certain else self.uncertain
        if name not in series:
            series[name] = _Series(has_gap=self.has_gap)
        series[name].add(value)


class Meter:
    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.offsets: dict[str, int] = defaultdict(int)
        """How many bytes of each source have been read."""
        self._reader = LineReader(collector)
        self.readings = Readings()
        self._partial: dict[str, bytes] = defaultdict(bytes)
        """The unfinished last line of each source."""
        self._tail = b""

    def feed(self, source: str, data: bytes) -> None:
        """Parse the next bytes of `source`, which is any name for a log or a file."""
        self.offsets[source] += len(data)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        data = self._partial[source] + data.replace(b"\r", b"\n")
        lines, _, rest = data.rpartition(b"\n")
        self._partial[source] = rest[-_PIECE:]
        self._read(lines)

    def end_source(self, source: str) -> None:
        """Parse the unfinished last line now, or it would follow the lines of later sources."""
        self._read(self._partial.pop(source, b""))

    def note_gap(self, source: str = "") -> None:
        """Take into account that text of `source` may be missing at this point.

        Any metric may have been reported in it. So none has a minimum or a maximum any more, or a
        latest value until it is reported again.
        """
        self._partial.pop(source, None)
        self.readings.has_gap = True
        for series in (*self.readings.certain.values(), *self.readings.uncertain.values()):
            series.add(None)

    def read_local(self, path: Path) -> None:
        """Parse what is new in a file, or all of a TensorBoard folder. It does blocking I/O."""
        if self.collector.format == "tensorboard":
            self.readings = Readings()
            for name, value in read_scalars(path, self.collector.names):
                self.readings.add(name, value, is_certain=True)
            return
        with suppress(FileNotFoundError, IsADirectoryError):
            while data := read_piece(path, self.offsets[str(path)], _PIECE):
                self.feed(str(path), data)

    @property
    def curve(self) -> list[float | None]:
        """The objective's values so far."""
        return self._series_of(self.collector.names[0]).curve

    def finish(self, mask: Mask) -> Measures:
        """Parse any unfinished lines, and return the result. `mask` is applied to quoted lines."""
        for source in list(self._partial):
            self.end_source(source)
        metrics = {
            name: summary
            for name in self.collector.names
            if (summary := self._series_of(name).summary)
        }
        measures = Measures(metrics=metrics, curve=self.curve if self.collector.live else [])
        measures.has_gap = self.readings.has_gap
        measures.has_diverged = self._series_of(self.collector.names[0]).has_diverged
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
        """A metric's certain values, or if it has none its uncertain ones."""
        return self.readings.certain.get(name) or self.readings.uncertain.get(name) or _Series()

    def _read(self, lines: bytes) -> None:
        for name, value, is_certain in self._reader.read(lines.decode(errors="replace")):
            self.readings.add(name, value, is_certain)


def is_primary(collector: Collector, pod: Json) -> bool:
    """Whether `pod` has the labels with which the collector selects the pods that report."""
    return collector.pod_labels.items() <= (at(pod, "metadata.labels") or {}).items()


def reports_metrics(request: AttemptRequest) -> bool:
    """Whether the attempt's metrics are to be read.

    It is true for any resource with a collector, because `is_primary` then decides pod by pod.
    """
    body, collector = request.body, request.collector
    if collector is None or not collector.pod_labels or not isinstance(body, Task):
        return collector is not None
    with suppress(Invalid):
        return body.pod is not None and is_primary(
            collector, as_pod(evaluate(body.pod.term, {"inputs": request.inputs}))
        )
    return False

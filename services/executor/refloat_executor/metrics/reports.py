"""Reads the metrics that any task reports, from the lines of its log that have the mark.

`refloat.report` prints such lines. The log is their only record, so a curve costs the journal
nothing, and can be drawn while its task runs. All I/O here is blocking.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.common.values import is_artifact
from refloat.plan.search import Collector
from refloat.protocol.events import Metrics
from refloat.runs.summaries import numbers_in
from refloat.steps.metrics import MARK
from refloat_executor.metrics.lines import LineReader, number_in
from refloat_executor.storage.capped_log import CUT

POSITIONS: Final = ("step", "epoch")
"""In a report, these say how far the task is. They are the axis of its curves, and no metrics."""
_MARK: Final = MARK.encode()
_REPORT: Final = re.compile(re.escape(_MARK) + rb"([^\r\n]*)")
_TRACED: Final = re.compile(rb"(?m)^\++ .*\Z")
_NOT_FINITE: Final = ("NaN", "Infinity", "-Infinity")
"""How metadata holds the numbers that JSON lacks."""
_PIECE: Final = 4 * limits.MIB
_LONGEST_LINE: Final = 64 * limits.KIB


@dataclass
class LastValues:
    metrics: Metrics = field(default_factory=dict)
    fault: str = ""
    """What the user is to be told of reports that could not be taken."""


def reports_in(text: bytes, collector: Collector | None = None) -> Iterator[Metrics]:
    """The values of each report. In a trial, a line that its `collector` reads is one too."""
    if collector is None:
        yield from filter(None, map(_values, _marked(text)))
        return
    reader = LineReader(collector)
    for line in text.splitlines():
        found = reader.read(line.decode(errors="replace")) if _MARK not in line else ()
        values = {name: _finite(value) for name, value, _ in found}
        yield from [values] if values else reports_in(line)


def last_values(log: Path) -> LastValues:
    """The last value of each metric in a log.

    Where a part of the log is missing, any metric may have been reported again. So only what comes
    after the last such place counts.
    """
    found = LastValues()
    for piece in _pieces(log):
        *before, after = CUT.split(piece)
        if before and (found.metrics or any(_MARK in each for each in before)):
            found = LastValues(fault="a log has a gap, so the metrics before it do not count")
        for words in _marked(after):
            _add(found, words)
    return found


def in_metadata(outputs: dict[str, Json]) -> Metrics:
    """The numbers that describe artifacts, as those of KFP's `log_metric` do."""
    described = {
        name: numbers
        for name, value in outputs.items()
        if is_artifact(value) and (numbers := _described_by(value["metadata"]))
    }
    return {
        name if len(described) == 1 else f"{output}.{name}": value
        for output, numbers in described.items()
        for name, value in numbers.items()
    }


def _described_by(metadata: dict[str, Json]) -> Metrics:
    return numbers_in(metadata) | {n: None for n, value in metadata.items() if value in _NOT_FINITE}


def _pieces(log: Path) -> Iterator[bytes]:
    """Each ends between two lines, even in a progress bar, so that no number is cut in two."""
    rest = b""
    with log.open("rb") as stream:
        while read := stream.read(_PIECE):
            text = rest + read
            end = max(text.rfind(b"\n") + 1, text.rfind(b"\r") + 1, len(text) - _LONGEST_LINE)
            yield text[:end]
            rest = text[end:]
    yield rest


def _add(found: LastValues, words: list[str]) -> None:
    for name, value in _values(words).items():
        if name in found.metrics or len(found.metrics) < limits.METRICS:
            found.metrics |= {} if name in POSITIONS else {name: value}
        else:
            found.fault = f"a task has more than {limits.METRICS} metrics. Its log has the others"
    if not found.fault and (odd := next((w for w in words if _pair(w) is None), None)):
        found.fault = f"a task has reported {quote(odd)}, which is not name=number"


def _marked(text: bytes) -> Iterator[list[str]]:
    """The words of each report."""
    for report in _REPORT.finditer(text):
        # With `set -x`, a shell also prints the command that makes the report.
        if not _TRACED.search(text, max(report.start() - 100, 0), report.start()):
            yield report[1].decode(errors="replace").split()


def _values(words: list[str]) -> Metrics:
    """A value that cannot be read is None, so that an earlier one does not pass for the last."""
    found: Metrics = {}
    is_clear = True
    for word in words:
        name, equals, _ = word.partition("=")
        # After a stray word, as in `val loss=1`, nothing tells which name a number belongs to.
        is_clear &= bool(equals)
        if name and equals:
            found[name] = _finite(pair[1]) if is_clear and (pair := _pair(word)) else None
    return found


def _pair(word: str) -> tuple[str, float] | None:
    name, _, text = word.removesuffix(",").partition("=")
    return None if not name or (number := number_in(text)) is None else (name, number)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None

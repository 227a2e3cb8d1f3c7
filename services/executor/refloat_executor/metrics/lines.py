"""Parses metrics from lines of text or of JSON.

A value that could stand for more than one number, such as `1,5` or `1.5k`, is reported as
unreadable. A guess could make a search choose the wrong trial.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from refloat.common.model import Json
from refloat.common.regex import compile_pattern
from refloat.plan.search import Collector
from refloat.steps.metrics import MARK

_SEPARATORS: Final = ",_'\u00a0\u202f\u2009"
"""The characters that may separate groups of thousands."""
# This matches everything that could be part of a value, so that `1.5k` is never read as 1.5.
# `number_in` then decides whether the match is a number.
_VALUE: Final = rf"""[-+\u2212]?(?:(?i:nan|inf(?:inity)?)\b|\.?\d(?:
    \d
    | \.(?=\d|[eE][-+]?\d)
    | (?<=\d)[eEdD][-+]?(?=\d) | (?<=\.)[eE][-+]?(?=\d)
    | [{_SEPARATORS}](?=\d)(?!\w+[ ]?=)   # Unless it starts the next pair, as in `a=1,2nd=3`.
    | [ ](?=\d{{3}}[.,]\d)                  # 1 234.5
    | [/:^*x\u00d7hm](?=\d)                 # 9/10, 1:30, 0x1F, 1m30s
    | (?:[kKMGT]i?|B)B?\b                   # 1.5k, 2GiB
)*)"""
# A number with separators of thousands. In `1,234` the comma may be a decimal comma, so a number
# with commas must also have a point or a second comma.
_GROUPED: Final = re.compile(
    rf"[-+]?[1-9]\d{{0,2}}(?!,\d{{3}}$)([{_SEPARATORS}])\d{{3}}(?:\1\d{{3}})*(?:\.\d+)?"
)
_COLOURS: Final = re.compile(r"\x1b\[[0-9;]*m")


class LineReader:
    """Finds the collector's metrics by its patterns, as JSON fields, or as `name=value`."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        names = "|".join(re.escape(name) for name in sorted(collector.names, key=len, reverse=True))
        # `val/loss` and `val_loss` are not `loss`.
        self._default_pattern = re.compile(
            rf"""(?<![\w/.-])({names})["']?[ \t]*([=:])[ \t]*["']?((?x:{_VALUE}))"""
        )

    def read(self, text: str) -> Iterator[tuple[str, float | None, bool]]:
        """Yield each metric's name, its value, and whether it is certainly a report.

        The value is None if it is unreadable. `loss=3` is certain, while `loss: 3` may be part of a
        sentence.
        """
        text = _COLOURS.sub("", text)
        if self._collector.only_reports:
            text = "\n".join(line.partition(MARK)[2] for line in text.splitlines())
        if self._collector.format == "json":
            pairs = (pair for line in text.splitlines() for pair in _fields(line))
        elif self._collector.patterns:
            patterns = [compile_pattern(pattern) for pattern in self._collector.patterns]
            matches = (m for line in text.splitlines() for p in patterns for m in p.finditer(line))
            pairs = (((match[1] or "").strip(), match[2]) for match in matches)
        else:
            yield from (
                (m[1], number_in(m[3]), m[2] == "=") for m in self._default_pattern.finditer(text)
            )
            return
        for name, value in pairs:
            if name in self._collector.names and not isinstance(value, bool):
                with suppress(TypeError, ValueError, OverflowError):
                    is_text = isinstance(value, str) and re.search(r"\d", value)
                    yield name, number_in(value) if is_text else float(value), True


def number_in(text: str) -> float | None:
    """None if the text could stand for more than one number, as `1,5` or `1.5k` could."""
    text = text.strip().replace("\u2212", "-").removesuffix("%")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    with suppress(ValueError):
        if "_" not in text:
            return float(text)
    return None


def _fields(line: str) -> list[tuple[str, Json]]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(line), dict):
            return list(fields.items())
    return []

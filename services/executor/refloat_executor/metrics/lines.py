"""Metrics in lines of text or of JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from refloat.model import Json
from refloat.patterns import compile_pattern
from refloat.search import Collector

_NUMBER: Final = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
_COLOURS: Final = re.compile(r"\x1b\[[0-9;]*m")


class LineReader:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        names = "|".join(re.escape(name) for name in sorted(collector.names, key=len, reverse=True))
        # `val/loss` and `val_loss` are not `loss`.
        self._usual = re.compile(
            rf"""(?<![\w/.-])({names})["']?[ \t]*([=:])[ \t]*["']?({_NUMBER})"""
        )

    def read(self, text: str) -> Iterator[tuple[str, float, bool]]:
        """Each name and value, and whether it is sure: `loss: 3` may be only a remark."""
        text = _COLOURS.sub("", text)
        if self._collector.format == "json":
            pairs = (pair for line in text.splitlines() for pair in _fields(line))
        elif self._collector.patterns:
            patterns = [compile_pattern(pattern) for pattern in self._collector.patterns]
            matches = (m for line in text.splitlines() for p in patterns for m in p.finditer(line))
            pairs = (((match[1] or "").strip(), match[2]) for match in matches)
        else:
            yield from ((m[1], float(m[3]), m[2] == "=") for m in self._usual.finditer(text))
            return
        for name, value in pairs:
            if name in self._collector.names and not isinstance(value, bool):
                with suppress(TypeError, ValueError, OverflowError):
                    yield name, float(value), True


def _fields(line: str) -> list[tuple[str, Json]]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(line), dict):
            return list(fields.items())
    return []

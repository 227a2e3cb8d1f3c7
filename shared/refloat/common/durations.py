"""Parses durations as people write them, and formats them for messages.

Accepted spellings include `10` (seconds), `500ms`, `1h30m`, `2 min` and ISO 8601's `PT10S`.
"""

import re

from refloat.common import limits
from refloat.common.problems import Invalid, quote

_SPELLINGS = {
    1e-3: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3_600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}
_UNITS = {word: size for size, words in _SPELLINGS.items() for word in words.split()}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER}) *([a-z]+)[ ,]*")
_ISO_8601 = re.compile(
    rf"p(?:({_NUMBER})w)?(?:({_NUMBER})d)?"
    rf"(?:t(?=.)(?:({_NUMBER})h)?(?:({_NUMBER})m)?(?:({_NUMBER})s)?)?"
)
_FIX = "Write a number of seconds, or a spelling such as 500ms, 10s, 5m, 1h30m or 1d."


def parse_duration(text: str) -> float:
    """Return the number of seconds that `text` stands for, or raise Invalid."""
    spelling = text.strip().lower()
    if spelling.startswith("-"):
        raise Invalid(f"{quote(text)} is negative", "A duration is zero or more.")
    seconds = _parse_seconds(spelling) if len(spelling) <= 100 else None
    if seconds is None:
        raise Invalid(f"{quote(text)} is not a duration", _FIX)
    if seconds > limits.DURATION_SECONDS:
        raise Invalid(f"{quote(text)} is longer than a year", "Use a shorter duration.")
    return round(seconds, 9)


def _parse_seconds(spelling: str) -> float | None:
    """Try a bare number, then ISO 8601, then a series of numbers with units."""
    if re.fullmatch(rf"\+?{_NUMBER}(?:e[-+]?[0-9]+)?", spelling):
        return float(spelling)
    if (iso := _ISO_8601.fullmatch(spelling)) and any(iso.groups()):
        return sum(float(n or 0) * _UNITS[u] for n, u in zip(iso.groups(), "wdhms", strict=True))
    total = 0.0
    position = 0
    while (part := _PART.match(spelling, position)) and part[2] in _UNITS:
        total += float(part[1]) * _UNITS[part[2]]
        position = part.end()
    return total if 0 < position == len(spelling) else None


def format_duration(seconds: float) -> str:
    """Return a short spelling such as `250ms`, `1.5s` or `1h30m`, rounded to at most two units."""
    # Each threshold is where rounding would reach the next unit, and print 1000ms or 60s.
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds >= 0.0005 else "0s"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m")) if hours else ((minutes, "m"), (rest, "s"))
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount)

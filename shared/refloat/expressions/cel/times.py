"""CEL's timestamps and durations, as `datetime` and `timedelta`. They count in microseconds."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.expressions.cel.operators import CelError, mismatch

_MICROSECONDS: Final[dict[str, Decimal | int]] = {
    "ns": Decimal("0.001"), "us": 1, "µs": 1, "ms": 10**3, "s": 10**6, "m": 60 * 10**6,
    "h": 3600 * 10**6,
}  # fmt: skip
_PART: Final = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h)")
_RFC_3339: Final = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
_LONGEST: Final = 64
"""No real time is written with more characters."""


def to_duration(value: Json) -> timedelta:
    if type(value) is timedelta:
        return value
    if type(value) is not str:
        raise mismatch("duration()", value)
    parts = value[1:] if value.startswith(("-", "+")) else value
    if len(value) <= _LONGEST and (parts == "0" or (parts and not _PART.sub("", parts))):
        total = sum(Decimal(number) * _MICROSECONDS[unit] for number, unit in _PART.findall(parts))
        if total < 2**63:
            return timedelta(microseconds=int(-total if value[0] == "-" else total))
    raise CelError(f"{quote(value)} is not a duration", "Write it as 1h30m, 90s or 500ms.")


def to_timestamp(value: Json) -> datetime:
    if type(value) is datetime:
        return value
    if type(value) is not str:
        raise mismatch("timestamp()", value)
    try:
        if len(value) <= _LONGEST and _RFC_3339.fullmatch(value.upper()):
            return datetime.fromisoformat(value.upper())
    except ValueError:
        pass
    raise CelError(f"{quote(value)} is not a timestamp", "Write it as 2030-01-31T12:00:00Z.")


def timestamp_text(value: datetime) -> str:
    is_milliseconds = value.microsecond and value.microsecond % 1000 == 0
    return value.isoformat(timespec="milliseconds" if is_milliseconds else "auto")


def duration_text(value: timedelta) -> str:
    """Write a duration as Go does, such as `1h0m0s` or `10ms`."""
    total = abs(value) // timedelta(microseconds=1)
    sign = "-" if value < timedelta(0) else ""
    if 0 < total < 10**6:
        return f"{sign}{total}µs" if total < 1000 else f"{sign}{Decimal(total) / 1000}ms"
    minutes, microseconds = divmod(total, 60 * 10**6)
    hours, minutes = divmod(minutes, 60)
    before = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{sign}{before}{Decimal(microseconds) / 10**6:f}s"


def _getter(
    name: str, of_timestamp: Callable[[datetime], int], unit: timedelta | None = None
) -> tuple[str, Callable[[Json], int]]:
    """For a duration, a getter gives the whole length in its `unit`."""

    def get(value: Json) -> int:
        if type(value) is datetime:
            return of_timestamp(value)
        if type(value) is timedelta and unit:
            return int(value / unit)
        raise mismatch(f"{name}()", value)

    return name, get


GETTERS: Final = dict(
    [
        _getter("getFullYear", lambda time: time.year),
        _getter("getMonth", lambda time: time.month - 1),
        _getter("getDate", lambda time: time.day),
        _getter("getDayOfMonth", lambda time: time.day - 1),
        _getter("getDayOfWeek", lambda time: time.isoweekday() % 7),
        _getter("getDayOfYear", lambda time: time.timetuple().tm_yday - 1),
        _getter("getHours", lambda time: time.hour, timedelta(hours=1)),
        _getter("getMinutes", lambda time: time.minute, timedelta(minutes=1)),
        _getter("getSeconds", lambda time: time.second, timedelta(seconds=1)),
        _getter(
            "getMilliseconds", lambda time: time.microsecond // 1000, timedelta(milliseconds=1)
        ),
    ]
)

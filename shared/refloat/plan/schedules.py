"""The times at which a schedule fires. All times here are in UTC.

cronsim follows Debian's cron when the clocks change. A fixed time that the change leaves out fires
just after it, and one that comes twice fires once. A schedule with `*` for its minute or its hour
goes on at its own pace.
"""

import heapq
import itertools
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Final
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from refloat.common.problems import Invalid, quote, suggest
from refloat.plan.triggers import Trigger

_WORDS: Final = {
    "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *", "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0", "@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@hourly": "0 * * * *",
}  # fmt: skip
_FIX: Final = 'Write minute, hour, day, month and weekday, such as "0 2 * * *" for 02:00 each day.'
_ORIGIN: Final = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_CHANGE: Final = timedelta(hours=3)
"""No time zone puts its clocks back by more than this."""


def read_cron(text: str, *, with_seconds: bool = False) -> str:
    """Return the expression in the form that a `Trigger` holds, or raise Invalid.

    Six fields are taken only `with_seconds`, because tools disagree on what a sixth one means.
    """
    words = _WORDS.get(text.strip().lower(), text).replace("?", "*").split()
    if len(text) > 500 or len(words) not in ((5, 6) if with_seconds else (5,)):
        raise Invalid(f"{quote(text)} does not have the five fields of a cron schedule", _FIX)
    expression = " ".join(words)
    try:
        next(CronSim(expression, _ORIGIN))
    except CronSimError as error:
        raise Invalid(f"{quote(text)} is not a cron schedule: {str(error).lower()}", _FIX) from None
    except StopIteration:
        raise Invalid(f"{quote(text)} never comes round", "Check its day and month.") from None
    return expression


def read_timezone(name: str) -> str:
    if name not in (known := available_timezones() - {"localtime"}):
        by_city = [each for each in sorted(known) if each.lower().endswith(f"/{name.lower()}")]
        fix = f"Did you mean {by_city[0]!r}?" if by_city else suggest(name, known, "time zones")
        raise Invalid(f"{quote(name)} is not a time zone", fix)
    return name


def times_after(trigger: Trigger, after: datetime) -> Iterator[datetime]:
    """Yield the schedule's times that are later than `after`, in order."""
    if trigger.starts_at:
        after = max(after, trigger.starts_at - timedelta(microseconds=1))
    if trigger.kind == "every":
        origin, step = trigger.starts_at or _ORIGIN, timedelta(seconds=trigger.every or 1)
        times: Iterator[datetime] = (
            origin + number * step for number in itertools.count((after - origin) // step + 1)
        )
    else:
        merged = heapq.merge(*(_cron_times(each, trigger.timezone, after) for each in trigger.cron))
        times = (time for time, _ in itertools.groupby(merged))
    return itertools.takewhile(lambda time: not trigger.ends_at or time <= trigger.ends_at, times)


def last_time(trigger: Trigger, after: datetime, until: datetime) -> datetime | None:
    """The schedule's last time in that span. It looks back in widening steps, for a long span."""
    back = timedelta(seconds=1)
    while True:
        start = max(after, until - back)
        found = list(itertools.takewhile(lambda time: time <= until, times_after(trigger, start)))
        if found or start == after:
            return found[-1] if found else None
        back *= 4


def _cron_times(expression: str, timezone: str, after: datetime) -> Iterator[datetime]:
    start = after.astimezone(ZoneInfo(timezone))
    if start.fold:  # In the hour that comes twice, cronsim would give the first one's times.
        start = (after - _LONGEST_CHANGE).astimezone(start.tzinfo)
    times = (each.astimezone(UTC) for each in CronSim(expression, start))
    return (time for time in times if time > after)

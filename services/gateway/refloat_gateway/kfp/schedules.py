"""Turns the schedule of a KFP recurring run into a trigger that fires at the same times."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Final, Self, TypeAlias

from pydantic import AwareDatetime, Field, model_validator

from refloat.common.durations import parse_duration
from refloat.common.errors import Refused
from refloat.common.problems import Invalid, quote
from refloat.plan.schedules import read_cron
from refloat.plan.triggers import Trigger
from refloat_gateway.bodies import Body

_Time: TypeAlias = Annotated[
    AwareDatetime, Field(gt=datetime(1970, 1, 2, tzinfo=UTC), lt=datetime(9000, 1, 1, tzinfo=UTC))
]
_LONGEST_INTERVAL: Final = 100 * 366 * 86_400
_FIX: Final = (
    'Write second, minute, hour, day, month and weekday, such as "0 0 2 * * *" for 02:00 UTC.'
)


class Span(Body):
    start_time: _Time | None = None
    end_time: _Time | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.start_time and self.end_time and self.end_time < self.start_time:
            raise ValueError("end_time is before start_time")
        return self


class CronSchedule(Span):
    cron: str


class PeriodicSchedule(Span):
    interval_second: int = Field(ge=1, le=_LONGEST_INTERVAL)


class Schedule(Body):
    """What KFP calls a trigger."""

    cron_schedule: CronSchedule | None = None
    periodic_schedule: PeriodicSchedule | None = None

    def as_trigger(self, created_at: datetime, at_once: int, *, catches_up: bool) -> Trigger:
        """In KFP the first time is after the start, never at it. Raises Refused."""
        given = self.cron_schedule or self.periodic_schedule
        if given is None or (self.cron_schedule and self.periodic_schedule):
            raise Refused("invalid", "trigger: give either cron_schedule or periodic_schedule.")
        trigger = Trigger(
            kind="every", at_once=at_once, latest_only=not catches_up, keeps_times=True
        )
        try:
            if isinstance(given, PeriodicSchedule):
                trigger.every = given.interval_second
            elif given.cron.startswith("@every "):
                trigger.every = max(int(parse_duration(given.cron.removeprefix("@every "))), 1)
            else:
                trigger.kind, trigger.cron = "cron", [_read_cron(given.cron)]
        except Invalid as error:
            raise Refused("invalid", f"cron: {error.message}. {error.fix}") from None
        start = (given.start_time or created_at).astimezone(UTC).replace(microsecond=0)
        trigger.starts_at = start + timedelta(seconds=trigger.every or 1)
        trigger.ends_at = given.end_time and given.end_time.astimezone(UTC)
        return trigger


def _read_cron(text: str) -> str:
    """KFP's first field is always the second. Of five fields, it is the weekday that is missing."""
    fields = text.split()
    if len(fields) not in (5, 6) and not text.startswith("@"):
        raise Invalid(f"{quote(text)} does not have the six fields of a KFP schedule", _FIX)
    if len(fields) == 5:
        fields.append("*")
    if len(fields) == 6:  # KFP's week ends at 6, whereas `1/2` would here go on to 7, a Sunday.
        fields[5] = re.sub(r"(^|,)(\w+)/", r"\1\2-6/", fields[5])
    try:
        return read_cron(" ".join(fields), with_seconds=True)
    except Invalid as error:
        raise Invalid(error.message, _FIX) from None

"""Works out the triggers that a deploy or a backfill gives a pipeline. It does no I/O."""

import secrets
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Final
from zoneinfo import ZoneInfo

from refloat.common.errors import Refused
from refloat.common.problems import Invalid
from refloat.plan.schedules import read_cron, read_timezone, times_after
from refloat.plan.triggers import Trigger
from refloat.protocol.catalog import ArmedTrigger, Entry
from refloat.protocol.pipelines import BackfillRequest, DeployRequest

_MAX_BACKFILL: Final = 10_000
_SAME_SOURCE: Final = {"kind", "cron", "timezone", "source", "starts_at"}


def triggers_for(request: DeployRequest, own: list[Trigger]) -> list[Trigger]:
    """The source's `own` triggers and the request's, with each pattern absolute. Raises Refused."""
    triggers = [each.model_copy() for each in (*own, *request.triggers)]
    if request.cron is None and request.timezone is not None:
        raise Refused("invalid", "timezone: it goes with `cron`. Give that too, or leave it out.")
    if request.cron is not None:
        if any(each.is_schedule for each in triggers):
            raise Refused("invalid", "cron: the pipeline has a schedule already. Change it there.")
        try:
            cron, zone = read_cron(request.cron), read_timezone(request.timezone or "UTC")
        except Invalid as error:
            raise Refused("invalid", f"{error.message}. {error.fix}") from None
        triggers.append(Trigger(kind="cron", cron=[cron], timezone=zone))
    for each in triggers:
        if each.kind == "files" and "://" not in each.source and not each.source.startswith("/"):
            if request.folder is None:
                fix = "Write a bucket's URI, or an absolute path on the executor's machine."
                raise Refused("invalid", f"triggers: {each.source} is a relative path. {fix}")
            each.source = f"{request.folder}/{each.source.removeprefix('./')}"
    return triggers


def arm(triggers: list[Trigger], before: list[ArmedTrigger], now: datetime) -> list[ArmedTrigger]:
    """A trigger that waits for the same thing as before goes on from where it was."""

    def source(trigger: Trigger) -> object:
        return trigger.model_dump(include=_SAME_SOURCE), trigger.kind == "every" and trigger.every

    left = [each for each in before if not each.backfill]
    found: dict[int, ArmedTrigger] = {}
    # Those that are unchanged come first, so that of two alike neither takes the other's cursor.
    for view in (lambda each: each, source):
        for number, trigger in enumerate(triggers):
            old = next((each for each in left if view(each.trigger) == view(trigger)), None)
            if old and number not in found:
                left.remove(old)
                found[number] = old.model_copy(update={"trigger": trigger})
    armed = [
        found.get(number) or ArmedTrigger(id=secrets.token_hex(8), trigger=trigger, since=now)
        for number, trigger in enumerate(triggers)
    ]
    # A backfill goes on with its schedule's new parameters, and ends if that is gone.
    for old in (each for each in before if each.backfill):
        if schedule := next((each for each in armed if each.id == old.copies), None):
            trigger = _for_backfill(schedule.trigger, old.trigger.ends_at)
            armed.append(old.model_copy(update={"trigger": trigger}))
    return armed


def replacements(
    before: list[ArmedTrigger], after: list[ArmedTrigger]
) -> list[tuple[ArmedTrigger, ArmedTrigger]]:
    """Pair each schedule or pattern that is gone with a new one, which takes over its cursor."""

    def only_in(
        these: list[ArmedTrigger], those: list[ArmedTrigger], kinds: tuple[str, ...]
    ) -> list[ArmedTrigger]:
        ids = {each.id for each in those}
        return [e for e in these if e.trigger.kind in kinds and not e.backfill and e.id not in ids]

    return [
        pair
        for kinds in (("cron", "every"), ("files",))
        for pair in zip(only_in(before, after, kinds), only_in(after, before, kinds), strict=False)
    ]


def backfills_for(
    entry: Entry, request: BackfillRequest, now: datetime
) -> tuple[list[ArmedTrigger], int]:
    """A backfill is a copy of a schedule that is far behind. Also returns the number of times."""
    schedules = [each for each in entry.triggers if each.trigger.is_schedule and not each.backfill]
    if not schedules:
        raise Refused("invalid", f"{entry.name} has no schedule. Deploy it with one first.")
    backfills, total = [], 0
    for schedule in schedules:
        zone = ZoneInfo(schedule.trigger.timezone)
        if not 1970 < request.start.year <= request.end.year < 9000:
            raise Refused("invalid", "the span must start after 1970, and end after it starts.")
        start, end = (
            t.replace(tzinfo=t.tzinfo or zone).astimezone(UTC) for t in (request.start, request.end)
        )
        if start > min(end, now):
            what = (
                "is after its end" if start > end else "is in the future, which the schedule runs"
            )
            raise Refused("invalid", f"the start of the span {what}. Give an earlier one.")
        trigger, since = (
            _for_backfill(schedule.trigger, min(end, now)),
            start - timedelta(microseconds=1),
        )
        if times := len(list(islice(times_after(trigger, since), _MAX_BACKFILL + 1))):
            name = secrets.token_hex(8)
            backfills.append(
                ArmedTrigger(id=name, trigger=trigger, since=since, copies=schedule.id)
            )
        total += times
    if not 0 < total <= _MAX_BACKFILL:
        what = f"more than {_MAX_BACKFILL:,} times" if total else "no time"
        raise Refused("invalid", f"the schedule has {what} in that span. Give another.")
    return backfills, total


def _for_backfill(schedule: Trigger, end: datetime | None) -> Trigger:
    return schedule.model_copy(update={"ends_at": end, "catch_up": None, "latest_only": False})


def check_no_circle(name: str, triggers: list[Trigger], entries: Mapping[str, Entry]) -> None:
    """Refuse triggers that would always start each other. Other circles are stopped at a firing."""

    def sources(of: list[Trigger]) -> list[str]:
        return [each.source for each in of if each.kind == "run" and each.when is None]

    paths, seen = [[source, name] for source in sources(triggers)], set[str]()
    for path in paths:
        if path[0] == name:
            circle = " -> ".join(path)
            raise Refused(
                "invalid",
                f"triggers: they would start each other in a circle, {circle}. Remove one.",
            )
        if path[0] in entries and path[0] not in seen:
            seen.add(path[0])
            own = [each.trigger for each in entries[path[0]].triggers]
            paths += ([source, *path] for source in sources(own))

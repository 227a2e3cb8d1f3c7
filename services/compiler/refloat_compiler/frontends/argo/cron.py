"""Reads when a CronWorkflow starts, as triggers. They take effect once it is deployed."""

import re
from datetime import datetime
from typing import Final
from zoneinfo import ZoneInfo

from refloat.common.durations import parse_duration
from refloat.documents.fields import Place
from refloat.plan.schedules import read_cron, read_timezone
from refloat.plan.triggers import Overlap, Trigger
from refloat_compiler.frontends.argo.fields import is_on, read_fields
from refloat_compiler.frontends.common.context import CompileContext, Interface
from refloat_compiler.frontends.common.fields import child, items, make_place, text

_FIELDS: Final = (
    "workflowSpec", "workflowMetadata", "schedule", "schedules", "timezone", "concurrencyPolicy",
    "suspend", "startingDeadlineSeconds", "when", "stopStrategy",
)  # fmt: skip
_INERT: Final = ("successfulJobsHistoryLimit", "failedJobsHistoryLimit")
_REFUSED: Final = {
    "when": "Say it in `schedules`, or give the first step a `when`.",
    "stopStrategy": "End the schedule with `refloat pause`, which an exit handler can also call.",
}
_OVERLAPS: Final[dict[str, Overlap]] = {"Allow": "allow", "Forbid": "skip", "Replace": "replace"}
_OWN_ZONE: Final = re.compile(r"(?:CRON_)?TZ=(\S+) +(.*)")


def read_schedule(
    top: Place, interface: Interface, context: CompileContext, *, is_main: bool
) -> None:
    """Give `interface` the triggers. They count only if the file `is_main`, and no task's."""
    spec = child(top, "spec") or make_place(top, {})
    fields = read_fields(spec, _FIELDS, context, _INERT)
    for key in (key for key in _REFUSED if key in fields and fields[key].value()):
        fields[key].problem(f"a CronWorkflow's `{key}` is not supported", _REFUSED[key])
    policy = (
        fields["concurrencyPolicy"].choice(_OVERLAPS, "policies")
        if text(spec, "concurrencyPolicy")
        else None
    )
    deadline = fields.get("startingDeadlineSeconds")
    common = Trigger(
        kind="cron",
        overlap=_OVERLAPS[policy or "Allow"],
        catch_up=(deadline.read(parse_duration) if deadline else None) or 0,
    )
    if text(spec, "timezone"):
        common.timezone = fields["timezone"].read(read_timezone) or "UTC"
    schedules = [
        *items(fields.get("schedules")),
        *([fields["schedule"]] if text(spec, "schedule") else []),
    ]
    if not schedules:
        spec.problem("the CronWorkflow has no schedule", 'Add `schedules: ["0 2 * * *"]`.')
    for place in schedules:
        if trigger := place.read(lambda written: _trigger(written, common)):
            _add(trigger, interface.triggers)
    interface.paused = is_on(fields["suspend"]) if "suspend" in fields else None
    if not (is_main and context.environment.is_stored):
        context.note(spec, "it runs once, now. `refloat deploy` on this file starts its schedule")
    elif any(_changes_clocks(each.timezone) for each in interface.triggers if each.cron):
        message = "a time that a change of the clocks skips or repeats runs once, unlike in Argo"
        context.note(fields.get("timezone", spec), message)


def _trigger(written: str, common: Trigger) -> Trigger:
    trigger = common.model_copy()
    if own := _OWN_ZONE.fullmatch(written.strip()):
        trigger.timezone, written = read_timezone(own[1]), own[2]
    if written.startswith("@every "):
        trigger.kind, trigger.every = "every", max(int(parse_duration(written[7:])), 1)
    else:
        trigger.cron = [read_cron(_as_debian(written))]
    return trigger


def _as_debian(expression: str) -> str:
    """Spell out the steps in the two fields for days, which Argo's library reads in its own way.

    For it, `*/2` restricts the days as any list does, so that either field is then enough for a
    match. Its week also ends with day 6, and not with a second Sunday.
    """
    words = expression.split()
    if len(words) == 5:
        words[2] = re.sub(r"[*?]/(?!1$)", "1-31/", words[2])
        words[4] = re.sub(r"[*?]/(?!1$)", "0-6/", words[4])
        words[4] = re.sub(r"(?<![\w-])(\w+)/", r"\1-6/", words[4])
    return " ".join(words)


def _add(trigger: Trigger, triggers: list[Trigger]) -> None:
    """Schedules share a trigger where they can, so that one time starts one run."""
    for other in triggers:
        if (other.every, other.timezone) == (trigger.every, trigger.timezone):
            other.cron = list(dict.fromkeys(other.cron + trigger.cron))
            return
    triggers.append(trigger)


def _changes_clocks(timezone: str) -> bool:
    zone = ZoneInfo(timezone)
    return len({datetime(2030, month, 1, tzinfo=zone).utcoffset() for month in (1, 7)}) > 1

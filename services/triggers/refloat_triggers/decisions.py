"""Decides what comes of each occasion on which a trigger is due. It does no I/O.

A decision is written into the trigger's cursor, with the submission if there is one. Only the
replica whose compare-and-swap stores that cursor has decided, and any replica can then carry it
out.
"""

from datetime import datetime, timedelta
from typing import Final, Literal
from zoneinfo import ZoneInfo

from pydantic_core import to_json

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.values import check_json
from refloat.plan.identity import digest
from refloat.plan.schedules import last_time, times_after
from refloat.plan.terms import ABSENT, Term, evaluate
from refloat.protocol.catalog import (
    CONDITION_IS_FALSE,
    ON_TIME,
    WAS_PAUSED,
    ArmedTrigger,
    Entry,
    Occasion,
    Pending,
    Started,
    TriggerCursor,
    decided_until,
)
from refloat.protocol.commands import run_id_stem
from refloat.protocol.events import RunSubmitted, Triggered
from refloat.protocol.pipelines import Firing

_FIRINGS_KEPT: Final = 50
_PARAMS_BYTES: Final = 256 * limits.KIB
"""They are stored in the cursor, which is one message."""
_LONGEST_CHAIN: Final = 100
_BACKFILLS_AT_ONCE: Final = 16


def is_late(time: datetime, now: datetime) -> bool:
    return now - time > ON_TIME


def next_scheduled(
    entry: Entry, armed: ArmedTrigger, cursor: TriggerCursor, now: datetime
) -> Occasion | datetime | None:
    """The schedule's next occasion if it is due, or else its time, or None if it has no more.

    Missed times that are not to be run come as one occasion, at the last of them.
    """
    if entry.paused and not armed.backfill:
        return None
    trigger, after = armed.trigger, decided_until(entry, armed, cursor)
    times = times_after(trigger, after)
    if (first := next(times, None)) is None or first > now:
        return first
    if trigger.latest_only and (following := next(times, None)) and following <= now:
        latest = last_time(trigger, after, now) or first
        return _missed(
            armed, after, first, latest, "Only the latest is run, unless `catch_up` says more"
        )
    if trigger.catch_up is not None:
        oldest = now - max(timedelta(seconds=trigger.catch_up), ON_TIME)
        if first < oldest:
            return _missed(armed, after, first, oldest, "That is further back than `catch_up`")
    # With the version in its key, a backfill runs a time again after a fix, and only then.
    key = f"{first.isoformat()} {entry.latest.digest}"
    return Occasion(key=key, time=first)


def _missed(
    armed: ArmedTrigger, after: datetime, first: datetime, end: datetime, why: str
) -> Occasion:
    last = last_time(armed.trigger, after, end - timedelta(microseconds=1)) or first
    zone = ZoneInfo(armed.trigger.timezone)
    since = f"the times from {first.astimezone(zone).isoformat()} to this one were"
    return Occasion(
        key=f"missed {last}",
        time=last,
        skip=f"{'it was' if last == first else since} missed. {why}",
    )


def run_id_for(entry: Entry, armed: ArmedTrigger, occasion: Occasion) -> str:
    stem, key = run_id_stem(entry.name), firing_key(entry, armed, occasion)
    if armed.trigger.is_schedule:
        local = occasion.time.astimezone(ZoneInfo(armed.trigger.timezone))
        return f"{stem}-{local:%Y%m%d-%H%M%S}-{key[:6]}"
    return f"{stem}-{key}"


def firing_key(entry: Entry, armed: ArmedTrigger, occasion: Occasion) -> str:
    """A backfill and its schedule give a time the same key."""
    return digest([entry.uid, armed.copies or armed.id, occasion.key])[:16]


def decide(
    entry: Entry,
    armed: ArmedTrigger,
    cursor: TriggerCursor,
    occasion: Occasion,
    now: datetime,
    refusal: str = "",
) -> Firing | None:
    """Record the occasion in the cursor, or return None if it must wait for an earlier run to end.

    `cursor.started` must hold only the runs that are still under way. A `refusal` says why the
    pipeline may start no run.
    """
    trigger, params, occasion = armed.trigger, dict[str, Json](), occasion.model_copy()
    try:
        if not (occasion.skip or occasion.fault):
            occasion.skip = _why_not_wanted(entry, armed, occasion)
        if not (occasion.skip or occasion.fault):
            params, occasion.fault = _params(armed, occasion), refusal
    except Invalid as error:
        occasion.fault = f"{error.message}. {error.fix}".strip()
    overlap = "start" if occasion.skip or occasion.fault else _overlap(armed, cursor, occasion)
    if overlap == "wait":
        return None
    if overlap == "skip":
        occasion.skip = f"run {cursor.started[-1].run_id} was still under way"
    firing = Firing(
        project=entry.project,
        pipeline=entry.reference,
        kind=trigger.kind,
        time=occasion.time,
        source=occasion.source[:1024],
        state="failed" if occasion.fault else "skipped" if occasion.skip else "starting",
        reason=(occasion.fault or occasion.skip)[:1000],
        backfill=armed.backfill,
        decided_at=now,
    )
    key = firing_key(entry, armed, occasion)
    if firing.state == "starting":
        firing.run_id = run_id_for(entry, armed, occasion)
        submission = RunSubmitted(
            run_id=firing.run_id,
            project=entry.project,
            by=entry.latest.by,
            command_id=f"firing-{key}-{now.timestamp() * 1e6:.0f}",
            pipeline=entry.reference,
            params=params,
            trigger=Triggered(
                kind=trigger.kind, time=firing.time, source=firing.source, chain=occasion.chain
            ),
        )
        replaced = [each.run_id for each in cursor.started] if overlap == "replace" else []
        cursor.pending = Pending(submission=submission, replaces=replaced)
        if trigger.overlap != "allow" or armed.backfill:
            cursor.started.append(Started(run_id=firing.run_id, time=firing.time, decided_at=now))
    cursor.firings.pop(key, None)
    cursor.firings = dict([*cursor.firings.items(), (key, firing)][-_FIRINGS_KEPT:])
    if trigger.is_schedule:
        cursor.done_until = occasion.time
    return firing


def _overlap(
    armed: ArmedTrigger, cursor: TriggerCursor, occasion: Occasion
) -> Literal["start", "skip", "wait", "replace"]:
    """Only a run that was under way at an occasion's own time makes it be skipped.

    One that is merely late waits its turn.
    """
    trigger, started = armed.trigger, cursor.started
    if trigger.overlap == "allow":
        return "wait" if len(started) >= _BACKFILLS_AT_ONCE else "start"
    if len(started) < trigger.at_once:
        return "wait" if cursor.queued and not occasion.was_queued else "start"
    if trigger.overlap == "queue" or trigger.keeps_times or armed.backfill:
        return "wait"
    was_first = any(each.decided_at > occasion.time for each in started)
    if was_first and (trigger.is_schedule or occasion.is_late):
        return "wait"
    is_older = any(each.time > occasion.time for each in started)
    return "replace" if trigger.overlap == "replace" and not is_older else "skip"


def _why_not_wanted(entry: Entry, armed: ArmedTrigger, occasion: Occasion) -> str:
    was_paused = entry.paused or (entry.unpaused_at and occasion.time < entry.unpaused_at)
    if was_paused and not (armed.backfill or armed.trigger.keeps_times or occasion.was_queued):
        return WAS_PAUSED
    if (when := armed.trigger.when) is not None:
        if not isinstance(wanted := _evaluate("when", when, armed, occasion), bool):
            raise Invalid(f"when: it gives {quote(wanted)}, not true or false", "Compare it.")
        if not wanted:
            return CONDITION_IS_FALSE
    if entry.name in occasion.chain or len(occasion.chain) >= _LONGEST_CHAIN:
        circle = " -> ".join([*occasion.chain, entry.name])
        raise Invalid(
            f"the triggers start each other in a circle: {circle}",
            "Remove one of them, or give it a `when`.",
        )
    return ""


def _params(armed: ArmedTrigger, occasion: Occasion) -> dict[str, Json]:
    terms = armed.trigger.params.items()
    params = {name: _evaluate(f"params.{name}", term, armed, occasion) for name, term in terms}
    if len(to_json(check_json(params))) > _PARAMS_BYTES:
        fix = "Pass large data as a `path`."
        raise Invalid(f"params: they have more than {_PARAMS_BYTES // limits.KIB} KiB", fix)
    return params


def _evaluate(place: str, term: Term, armed: ArmedTrigger, occasion: Occasion) -> Json:
    local = occasion.time.astimezone(ZoneInfo(armed.trigger.timezone))
    time = local.isoformat(timespec="seconds").replace("+00:00", "Z")
    try:
        value = evaluate(term, {"trigger": {"time": time, "date": time[:10], **occasion.values}})
    except Invalid as error:
        raise Invalid(f"{place}: {error.message}", error.fix) from None
    if value is ABSENT:
        raise Invalid(f"{place}: it reads a value that is not there", "Guard it with has().")
    return value

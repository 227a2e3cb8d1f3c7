"""Puts together what users see of stored pipelines. It needs no service to be running."""

import asyncio
from datetime import datetime
from itertools import islice
from typing import Final
from zoneinfo import ZoneInfo

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Bus
from refloat.bus.run_index import RunIndex
from refloat.common.durations import format_duration
from refloat.common.model import utc_now
from refloat.plan.schedules import times_after
from refloat.plan.triggers import Trigger
from refloat.protocol.catalog import ArmedTrigger, Entry, TriggerCursor
from refloat.protocol.pipelines import PipelineVersion, StoredPipeline, TriggerStatus

_VERSIONS: Final = 100
_NEXT_TIMES: Final = 3
_AT_ONCE: Final = 32


async def every_pipeline(bus: Bus, project: str) -> list[StoredPipeline]:
    # An entry that is written meanwhile comes again, and the later one counts.
    latest = {entry.name: entry async for _, entry in Catalog(bus, project).changes()}
    entries = [latest[name] for name in sorted(latest) if not latest[name].deleted]
    found: list[StoredPipeline] = []
    for start in range(0, len(entries), _AT_ONCE):
        batch = entries[start : start + _AT_ONCE]
        found += await asyncio.gather(*(status_of(bus, each, is_brief=True) for each in batch))
    return found


async def status_of(bus: Bus, entry: Entry, *, is_brief: bool = False) -> StoredPipeline:
    catalog, index, now = Catalog(bus, entry.project), RunIndex(bus), utc_now()
    cursors = [(await catalog.cursor(entry, each.id))[0] for each in entry.triggers]
    firings = [firing for cursor in cursors for firing in reversed(cursor.firings.values())]
    firings = sorted(firings, key=lambda each: each.decided_at, reverse=True)[
        : 1 if is_brief else None
    ]
    started = [each for each in firings if each.run_id]
    runs = await asyncio.gather(*(index.get(each.run_id or "") for each in started))
    for firing, run in zip(started, runs, strict=True):
        firing.run_state = run.state if run and run.project == entry.project else None
    triggers = (_status(entry, *pair, now) for pair in zip(entry.triggers, cursors, strict=True))
    versions = await catalog.versions(entry, 1 if is_brief else _VERSIONS)
    return StoredPipeline(
        project=entry.project,
        name=entry.name,
        version=entry.latest.number,
        paused=entry.paused,
        triggers=[each for each in triggers if each.next_times or not each.backfill],
        versions=[PipelineVersion.model_validate(dict(each)) for each in versions],
        firings=firings,
    )


def describe(trigger: Trigger) -> str:
    every = format_duration(trigger.every or 0)
    return {
        "cron": f"cron {' and '.join(trigger.cron)} in {trigger.timezone}",
        "every": f"every {every}",
        "run": f"when a run of {trigger.source} ends as {' or '.join(trigger.states)}",
        "event": f"on the event {trigger.source}",
        "files": f"on new files {trigger.source}, looked for every {every}",
    }[trigger.kind]


def _status(
    entry: Entry, armed: ArmedTrigger, cursor: TriggerCursor, now: datetime
) -> TriggerStatus:
    trigger, times = armed.trigger, list[datetime]()
    if trigger.is_schedule and (armed.backfill or not entry.paused):
        after = (cursor.done_until or armed.since) if armed.backfill else now
        times = list(islice(times_after(trigger, after), _NEXT_TIMES))
    return TriggerStatus(
        kind=trigger.kind,
        description=f"backfill of {describe(trigger)}" if armed.backfill else describe(trigger),
        source=trigger.source,
        timezone=trigger.timezone,
        overlap=trigger.overlap,
        queued=len(cursor.queued),
        backfill=armed.backfill,
        next_times=[each.astimezone(ZoneInfo(trigger.timezone)) for each in times],
    )

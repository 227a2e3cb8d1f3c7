"""Looks at each trigger when it is due: at a schedule, for new files, or at a queue of messages.

Every replica does this for every trigger. The cursor's compare-and-swap picks the one that fires,
so there is no leader whose death would make a firing late.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Final, TypeAlias

import structlog

from refloat.bus.catalog_copy import CatalogCopy
from refloat.bus.connection import BUS_ERRORS
from refloat.bus.publisher import SequenceConflict
from refloat.common import aio
from refloat.common.errors import Unreachable
from refloat.common.model import utc_now
from refloat.protocol.catalog import Occasion
from refloat_triggers.decisions import next_scheduled
from refloat_triggers.firing import Firer, OpenTrigger

_Key: TypeAlias = tuple[tuple[str, str], str]
"""An entry's key and a trigger's id."""

_TICK: Final = 1
"""The longest sleep. The time of day is read after each, as a laptop may have been suspended."""
_AT_ONCE: Final = 64
_SOON: Final = timedelta(seconds=1)
_AT_EMPTY_QUEUE: Final = timedelta(seconds=60)
"""Another replica may queue a message, and die before it has fired for it."""
_AFTER_A_BUG: Final = timedelta(seconds=30)

log = structlog.get_logger()


class Clock:
    """`look_for_files` fires a trigger on files, and returns when to look again."""

    def __init__(
        self,
        known: CatalogCopy,
        firer: Firer,
        look_for_files: Callable[[OpenTrigger], Awaitable[datetime | None]],
    ) -> None:
        self._known, self._firer, self._look_for_files = known, firer, look_for_files
        self._due: dict[_Key, datetime] = {}
        self._looking: dict[_Key, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self.woken = asyncio.Event()

    async def run(self) -> None:
        try:
            while True:
                self.woken.clear()
                with suppress(*BUS_ERRORS):
                    await self._known.refresh()
                    self._start_looks()
                waiting = (due for key, due in self._due.items() if key not in self._looking)
                first, now = min(waiting, default=None), utc_now()
                pause = min((first - now).total_seconds(), _TICK) if first else _TICK
                await aio.wait_for_event(self.woken, max(pause, 0.01))
        finally:
            await aio.cancel_and_wait(*self._looking.values())
            self._known.changed.update(self._known.entries)

    def _start_looks(self) -> None:
        now, known = utc_now(), self._known
        while known.changed:
            entry = known.entries.get(changed := known.changed.pop())
            for armed in entry.triggers if entry else ():
                self._due[changed, armed.id] = now
        for key in [k for k, due in self._due.items() if due <= now and k not in self._looking]:
            del self._due[key]
            self._looking[key] = asyncio.create_task(self._look_and_plan(key))

    async def _look_and_plan(self, key: _Key) -> None:
        try:
            due = await self._look(key)
        except (SequenceConflict, Unreachable, *BUS_ERRORS):
            # If another replica is firing it, the next look sees to it that the run has started.
            due = utc_now() + _SOON
        except Exception:  # The other triggers must go on.
            log.exception("a trigger failed", pipeline="/".join(key[0]))
            due = utc_now() + _AFTER_A_BUG
        finally:
            del self._looking[key]
        if due:
            self._due.setdefault(key, due)  # A change to the pipeline may have made it due already.
        if key in self._due and self._due[key] <= utc_now() + timedelta(seconds=_TICK):
            self.woken.set()

    async def _look(self, key: _Key) -> datetime | None:
        """Fire the trigger if it is due. Return when to look again, or None if there is no need."""
        if (found := self._known.find(*key)) is None:
            return None
        if found[1].trigger.kind == "files":  # A slow bucket must not use up the schedules' turns.
            async with self._firer.open(*found) as trigger:
                return await self._look_for_files(trigger)
        async with self._turns, self._firer.open(*found) as trigger:
            if not found[1].trigger.is_schedule:
                if found[0].paused:  # What was queued before the pause waits for its end.
                    return None
                return utc_now() + (_SOON if await trigger.fire_queued() else _AT_EMPTY_QUEUE)
            due = next_scheduled(*found, trigger.cursor, utc_now())
            if isinstance(due, Occasion):
                if not await trigger.fire(due):
                    return utc_now() + _SOON
                due = next_scheduled(*found, trigger.cursor, utc_now())
            return utc_now() if isinstance(due, Occasion) else due

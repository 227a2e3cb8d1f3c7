"""The runs that were asked for lately, each read on from where its journal was left."""

import asyncio
import bisect
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.journal import Journal
from refloat.common import aio
from refloat.protocol import events
from refloat.protocol.commands import check_run_id, no_such_run
from refloat.protocol.events import Event
from refloat_gateway.run_details import RunDetails

_KEPT: Final = 32
_SILENCE: Final = 2


@dataclass
class _Entry:
    details: RunDetails
    journal: Journal
    marks: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)])
    """Where a reader can begin: the last `seq` of a commit, and its position."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class RunCache:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._entries: OrderedDict[str, _Entry] = OrderedDict()

    async def details(self, run_id: str) -> RunDetails:
        return (await self._current(run_id)).details

    async def follow(
        self, run_id: str, after: int, is_over: Callable[[bool], bool]
    ) -> AsyncGenerator[Event | None, None]:
        """The events after `after`, and None for a silence.

        `is_over` is told whether the run has ended.
        """
        entry, news = await self._current(run_id), asyncio.Event()
        mark = entry.marks[bisect.bisect_right(entry.marks, after, key=lambda m: m[0]) - 1]
        journal, uid = Journal(self._bus, run_id, *mark), entry.details.run.run_uid
        ended = entry.details.run.finished

        async def wake(_: object) -> None:
            news.set()

        live = await self._bus.nc.subscribe(self._bus.topology.status(run_id, ">"), cb=wake)
        try:
            while True:
                news.clear()
                with suppress(*BUS_ERRORS):
                    async for commit in journal.read():
                        for event in commit:
                            if event.run_uid != uid:
                                return
                            ended = isinstance(event, events.EPOCH_ENDS)
                            if event.seq > after:
                                after = event.seq
                                yield event
                    if is_over(ended) or not journal.exists:
                        return
                if self._bus.nc.is_closed:
                    return
                await aio.wait_for_event(news, _SILENCE)
                if not news.is_set():
                    yield None
        finally:
            with suppress(*BUS_ERRORS):
                await live.unsubscribe()

    async def _current(self, run_id: str) -> _Entry:
        entry = self._entries.pop(check_run_id(run_id), None)
        entry = self._entries[run_id] = entry or _Entry(
            RunDetails(run_id), Journal(self._bus, run_id)
        )
        if len(self._entries) > _KEPT:
            self._entries.popitem(last=False)
        async with entry.lock:
            async for commit in entry.journal.read():
                for event in commit:
                    if event.run_uid != entry.details.run.run_uid:  # The id is a new run's.
                        entry.details, entry.marks = RunDetails(run_id), [(0, 0)]
                    if event.seq == entry.details.run.seq + 1:
                        if event is commit[0]:
                            entry.marks.append((event.seq - 1, entry.journal.position))
                        entry.details.apply(event)
            if not entry.journal.exists:
                self._entries.pop(run_id, None)
                raise no_such_run(run_id)
        return entry

"""Tells `refloat up` which runs need an executor.

It reads only the runs that are under way, so its cost does not grow with the number of stored runs.
It has two sources: changes to the run index, and the queue of attempts.
"""

import asyncio
import time
from contextlib import suppress
from typing import Final

import structlog

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.queues import count_by_run
from refloat.bus.run_index import RunIndex
from refloat.plan.model import BackendName
from refloat.runs.models import RunSummary

_QUIET: Final = 5
"""A run that has had no attempt for this many seconds is let go, as it may wait for days. The poll
finds it when it has one again.
"""

log = structlog.get_logger()


class ActiveRuns:
    """The runs of one back end that need an executor. Both `follow_` methods must be running."""

    def __init__(self, bus: Bus, backend: BackendName) -> None:
        self.changed = asyncio.Event()
        """Set when `runs` may have changed. The reader clears it."""
        self._bus, self._backend, self._index = bus, backend, RunIndex(bus)
        self._unfinished: dict[str, float] = {}
        """When each last changed or had attempts, by the monotonic clock."""
        self._queued: dict[str, int] = {}

    @property
    def runs(self) -> dict[str, int]:
        """Each run, with how many attempts it had in the queue at the last poll."""
        return dict.fromkeys(self._unfinished, 0) | self._queued

    async def follow_index(self) -> None:
        """Learn at once of each run that starts or ends from now on."""
        while True:
            async for run in self._index.changes():
                self._record(run)
            # The connection was renewed, so changes may have been missed. The poll starts afresh.
            self._unfinished.clear()
            self._queued.clear()

    async def follow_queue(self) -> None:
        """Poll for runs with queued attempts. This finds those that started earlier, too."""
        queue = self._bus.topology.attempts(self._backend)
        while True:
            with suppress(*BUS_ERRORS):
                # A run that has ended is included if it left withdrawn attempts in the queue, so
                # that an executor takes them and drops them.
                queued = await count_by_run(self._bus.js, queue)
                new = queued.keys() - self._queued.keys()
                found = [await self._index.get(run_id) for run_id in new - self._unfinished.keys()]
                # They are announced together, so that the first does not get every slot.
                for run in filter(None, found):
                    self._record(run)
                if new:
                    self.changed.set()
                self._queued, now = queued, time.monotonic()
                self._unfinished = {
                    run_id: now if run_id in queued else seen
                    for run_id, seen in self._unfinished.items()
                    if run_id in queued or now - seen < _QUIET
                }
            await asyncio.sleep(1)

    def _record(self, run: RunSummary) -> None:
        if run.finished:
            self._unfinished.pop(run.run_id, None)
            self._queued.pop(run.run_id, None)
        elif run.backend == self._backend:
            self._unfinished[run.run_id] = time.monotonic()
        else:
            log.warning("not for this back end", run=run.run_id, needs=run.backend)
        self.changed.set()

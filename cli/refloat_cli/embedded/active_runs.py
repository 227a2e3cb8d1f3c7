"""Tells `refloat up` which runs need an executor.

It reads only the runs that are under way, so its cost does not grow with the number of stored runs.
It has two sources: changes to the run index, and the queue of attempts.
"""

import asyncio
from contextlib import suppress

import structlog

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.queues import count_by_run
from refloat.bus.run_index import RunIndex
from refloat.plan.model import BackendName
from refloat.runs.models import RunSummary

log = structlog.get_logger()


class ActiveRuns:
    """The runs of one back end that need an executor. Both `follow_` methods must be running."""

    def __init__(self, bus: Bus, backend: BackendName) -> None:
        self.changed = asyncio.Event()
        """Set when `runs` may have changed. The reader clears it."""
        self._bus, self._backend, self._index = bus, backend, RunIndex(bus)
        self._unfinished: set[str] = set()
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
                found = [await self._index.get(run_id) for run_id in new - self._unfinished]
                # They are announced together, so that the first does not get every slot.
                for run in filter(None, found):
                    self._record(run)
                if new:
                    self.changed.set()
                self._queued = queued
            await asyncio.sleep(1)

    def _record(self, run: RunSummary) -> None:
        if run.finished:
            self._unfinished.discard(run.run_id)
            self._queued.pop(run.run_id, None)
        elif run.backend == self._backend:
            self._unfinished.add(run.run_id)
        else:
            log.warning("not for this back end", run=run.run_id, needs=run.backend)
        self.changed.set()

"""Which runs need an executor. It reads only what is under way, however many runs are stored."""

import asyncio
from contextlib import suppress

import structlog

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.run_index import RunIndex
from refloat.plan.model import Backend
from refloat.runs.models import RunSummary

log = structlog.get_logger()


class ActiveRuns:
    def __init__(self, bus: Bus, backend: Backend) -> None:
        self.changed = asyncio.Event()
        self._bus, self._backend, self._index = bus, backend, RunIndex(bus)
        self._unfinished: set[str] = set()
        self._queued: set[str] = set()

    @property
    def runs(self) -> set[str]:
        return self._unfinished | self._queued

    async def follow_index(self) -> None:
        """This tells of a run at once, but only if it starts or ends from now on."""
        while True:
            async for run in self._index.changes():
                self._note(run)
            self._unfinished.clear()
            self._queued.clear()

    async def follow_queue(self) -> None:
        queue = self._bus.topology.attempts(self._backend)
        while True:
            with suppress(*BUS_ERRORS):
                subjects = (
                    await self._bus.js.stream_info(queue.stream, queue.subject)
                ).state.subjects
                # A run that has ended may have withdrawn attempts here, which an executor drops.
                queued = {subject.rpartition(".")[2] for subject in subjects or ()}
                for run_id in queued - self._queued - self._unfinished:
                    if run := await self._index.get(run_id):
                        self._note(run)
                if queued - self._queued:
                    self.changed.set()
                self._queued = queued
            await asyncio.sleep(1)

    def _note(self, run: RunSummary) -> None:
        if run.finished:
            self._unfinished.discard(run.run_id)
            self._queued.discard(run.run_id)
        elif run.backend == self._backend:
            self._unfinished.add(run.run_id)
        else:
            log.warning("not for this back end", run=run.run_id, needs=run.backend)
        self.changed.set()

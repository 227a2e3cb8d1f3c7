"""Publishes committed events on the status subjects, for whoever follows a run live.

These are plain NATS messages, which may be lost. That is safe, because a subscriber who sees a gap
in `seq` reads the journal.
"""

import asyncio
import time
from contextlib import suppress
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.protocol.events import Event

_FLUSH_INTERVAL: Final = 0.03
"""During a burst, events are held for up to this many seconds and sent together. Waking each
subscriber for each commit would take the processor away from the work.
"""


class StatusPublisher:
    """Sends an event at once when things are quiet, and in batches during a burst."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._held: list[tuple[str, bytes]] = []
        self._sent_at = 0.0
        self._later: asyncio.Task[None] | None = None

    async def publish(
        self, run_id: str, events: list[tuple[Event, bytes]], *, at_once: bool
    ) -> None:
        """Each event comes with its JSON. `at_once` is for the end of a run."""
        self._held += [(self._bus.topology.status(run_id, e.type), data) for e, data in events]
        if at_once or time.monotonic() - self._sent_at >= _FLUSH_INTERVAL:
            await self.flush()
        elif self._later is None:
            self._later = asyncio.create_task(self._flush_later())

    async def flush(self) -> None:
        held, self._held, self._sent_at = self._held, [], time.monotonic()
        with suppress(*BUS_ERRORS):
            for subject, data in held:
                await self._bus.nc.publish(subject, data)

    async def _flush_later(self) -> None:
        await asyncio.sleep(_FLUSH_INTERVAL)
        self._later = None
        await self.flush()

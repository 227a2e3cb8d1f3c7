"""Publishes committed events to status subscribers."""

import asyncio
import time
from contextlib import suppress
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus

_EVERY: Final = 0.03


class StatusPublisher:
    """In a burst, events go out together, so that subscribers do not take the time of the work."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._held: list[tuple[str, bytes]] = []
        self._sent_at = 0.0
        self._later: asyncio.Task[None] | None = None

    async def publish(self, run_id: str, events: list[tuple[str, bytes]], *, at_once: bool) -> None:
        self._held += [(self._bus.topology.status(run_id, kind), data) for kind, data in events]
        if at_once or time.monotonic() - self._sent_at >= _EVERY:
            await self.flush()
        elif self._later is None:
            self._later = asyncio.create_task(self._flush_later())

    async def flush(self) -> None:
        held, self._held, self._sent_at = self._held, [], time.monotonic()
        with suppress(*BUS_ERRORS):
            for subject, data in held:
                await self._bus.nc.publish(subject, data)

    async def _flush_later(self) -> None:
        await asyncio.sleep(_EVERY)
        self._later = None
        await self.flush()

"""Stores the tickets for a project's pools under one key, which is changed by compare-and-swap."""

import zlib

from pydantic_core import from_json, to_json

from refloat.bus.connection import Bus
from refloat.bus.lookup import if_found
from refloat.protocol.pools import Portion, Ticket


class PoolLedger:
    def __init__(self, bus: Bus, project: str) -> None:
        self._bus, self._bucket, self._key = bus, bus.topology.claims_bucket, f"pools.{project}"
        self._data, self._tickets = b"", list[Ticket]()
        """What was last read or written. It saves parsing the same list again."""

    async def read(self) -> tuple[list[Ticket], int]:
        """The tickets, and the revision to name when writing."""
        subject = f"$KV.{self._bucket}.{self._key}"
        stored = await if_found(self._bus.js.get_last_msg(f"KV_{self._bucket}", subject))
        if stored is None or not stored.data:
            return [], 0
        if stored.data != self._data:
            rows = (Ticket(*row) for row in from_json(zlib.decompress(stored.data)))
            self._tickets = [
                t._replace(portions=tuple(Portion(*s) for s in t.portions)) for t in rows
            ]
            self._data = stored.data
        return self._tickets, stored.seq or 0

    async def write(self, tickets: list[Ticket], revision: int) -> None:
        """Raises SequenceConflict if the list has changed since it was read."""
        data = zlib.compress(to_json(tickets), 1)
        await self._bus.put(self._bucket, self._key, data, revision)
        self._data, self._tickets = data, tickets

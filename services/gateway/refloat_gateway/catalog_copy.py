"""The gateway's copy of the catalog's entries. Reading them all takes one request for each."""

import asyncio

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Bus
from refloat.protocol.catalog import Entry


class CatalogCopy:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._position, self._reconnects = bus, 0, bus.reconnects
        self._entries: dict[str, Entry] = {}
        self._turn = asyncio.Lock()

    async def entries(self) -> list[Entry]:
        """The deployed pipelines by name, with every change that was made before the call."""
        async with self._turn:
            # A server that has restarted may have lost the end of its stream.
            if self._reconnects != self._bus.reconnects:
                self._entries, self._position, self._reconnects = {}, 0, self._bus.reconnects
            async for position, entry in Catalog(self._bus).changes(self._position):
                self._entries[entry.name], self._position = entry, position
            return [each for _, each in sorted(self._entries.items()) if not each.deleted]

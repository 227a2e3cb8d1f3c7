"""A service's copy of the catalog's entries, which costs one request to bring up to date."""

import asyncio

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Bus
from refloat.protocol.catalog import ArmedTrigger, Entry


class CatalogCopy:
    def __init__(self, bus: Bus) -> None:
        self.entries: dict[str, Entry] = {}
        self.changed: set[str] = set()
        """The names of the entries that have changed. Whoever acts on that takes them out."""
        self._bus, self._position, self._reconnects = bus, 0, bus.reconnects
        self._turn = asyncio.Lock()
        self._refreshes = 0
        """How many have begun. A caller needs none of its own if one has begun and ended since."""
        self._last_finished = 0

    async def refresh(self) -> None:
        """After this, the copy has every change that was made before the call."""
        needed = self._refreshes + 1
        async with self._turn:
            if self._last_finished >= needed:
                return
            self._refreshes += 1
            # A server that has restarted may have lost the end of its stream.
            reconnects = self._bus.reconnects
            start = self._position if reconnects == self._reconnects else 0
            changes = [each async for each in Catalog(self._bus).changes(start)]
            self.entries = self.entries if start else {}
            self._position, self._reconnects = changes[-1][0] if changes else start, reconnects
            for _, entry in changes:
                self.entries.pop(entry.name, None)
                self.entries |= {} if entry.deleted else {entry.name: entry}
                self.changed.add(entry.name)
            self._last_finished = self._refreshes

    async def by_name(self) -> list[Entry]:
        await self.refresh()
        return [self.entries[name] for name in sorted(self.entries)]

    def find(self, name: str, trigger_id: str) -> tuple[Entry, ArmedTrigger] | None:
        entry = self.entries.get(name)
        armed = (
            next((each for each in entry.triggers if each.id == trigger_id), None)
            if entry
            else None
        )
        return (entry, armed) if entry and armed else None

    def waiting_for(self, kind: str, source: str) -> list[tuple[Entry, ArmedTrigger]]:
        return [
            (entry, armed)
            for entry in self.entries.values()
            for armed in entry.triggers
            if armed.trigger.source == source and armed.trigger.kind == kind
        ]

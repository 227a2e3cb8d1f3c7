"""A service's copy of the catalog's entries, which costs one request to bring up to date."""

import asyncio

from refloat.bus.catalog import Catalog
from refloat.bus.connection import Bus
from refloat.protocol.catalog import ArmedTrigger, Entry


class CatalogCopy:
    def __init__(self, bus: Bus) -> None:
        self.entries: dict[tuple[str, str], Entry] = {}
        """Those of all projects, each by its `key`."""
        self.changed: set[tuple[str, str]] = set()
        """The keys of the entries that have changed. Whoever acts on that takes them out."""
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
            changes = [each async for each in Catalog(self._bus, "*").changes(start)]
            self.entries = self.entries if start else {}
            self._position, self._reconnects = changes[-1][0] if changes else start, reconnects
            for _, entry in changes:
                self.entries.pop(entry.key, None)
                self.entries |= {} if entry.deleted else {entry.key: entry}
                self.changed.add(entry.key)
            self._last_finished = self._refreshes

    async def of(self, project: str) -> dict[str, Entry]:
        """A project's entries as they are now, in the order of their names."""
        await self.refresh()
        return {key[1]: self.entries[key] for key in sorted(self.entries) if key[0] == project}

    def find(self, key: tuple[str, str], trigger_id: str) -> tuple[Entry, ArmedTrigger] | None:
        entry = self.entries.get(key)
        armed = (
            next((each for each in entry.triggers if each.id == trigger_id), None)
            if entry
            else None
        )
        return (entry, armed) if entry and armed else None

    def waiting_for(self, project: str, kind: str, source: str) -> list[tuple[Entry, ArmedTrigger]]:
        return [
            (entry, armed)
            for entry in self.entries.values()
            if entry.project == project
            for armed in entry.triggers
            if armed.trigger.source == source and armed.trigger.kind == kind
        ]

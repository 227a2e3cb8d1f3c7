"""A service's copy of the run index, with which it filters and sorts any number of runs at once."""

import asyncio
from contextlib import aclosing

from refloat.bus.connection import Bus
from refloat.bus.peeking import subjects_of
from refloat.bus.run_index import RunIndex
from refloat.runs.listing import Row


class IndexCopy:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._stream = bus, f"KV_{bus.topology.index_bucket}"
        self._rows: dict[str, Row] = {}
        """By the run's id, and in the order of their positions."""
        self._position, self._reconnects = 0, bus.reconnects
        self._turn = asyncio.Lock()

    async def rows(self, project: str) -> list[Row]:
        """A project's runs as they are now, starting with the one that changed last."""
        async with self._turn:
            await self._refresh()
            return [row for row in reversed(self._rows.values()) if row.project == project]

    async def _refresh(self) -> None:
        bus, rows = self._bus, self._rows
        if self._reconnects != bus.reconnects:  # A server that restarts may lose its stream's end.
            self._position, self._reconnects = 0, bus.reconnects
            rows.clear()
        state = (await bus.js.stream_info(self._stream)).state
        if state.last_seq > self._position:
            async with aclosing(RunIndex(bus).after(self._position, state.last_seq)) as changed:
                async for row in changed:
                    rows.pop(row.run_id, None)
                    rows[row.run_id], self._position = row, row.position
            state = (await bus.js.stream_info(self._stream)).state
        if state.messages < len(rows):  # A delete leaves no message, so only the count shows it.
            left = {each.rpartition(".")[2] for each in await subjects_of(bus, self._stream)}
            for run_id in rows.keys() - left:
                del rows[run_id]

"""Replays whole runs, with all their nodes.

Programs poll the gateway for a whole run, so there the latest replays are kept and only extended.
"""

import asyncio
import math
from collections import OrderedDict
from contextlib import aclosing
from typing import Final

from refloat.bus.connection import Bus
from refloat.bus.cursor import Cursor, JournalChanged
from refloat.client.bus_errors import call_bus
from refloat.runs.models import Run
from refloat.runs.projection import RunProjection

_LARGE: Final = 20_000
"""This many events take about a second to replay."""
_KEPT_RUNS: Final = 32
_KEPT_EVENTS: Final = 100_000
"""How many events the kept runs may have together, apart from the largest."""


class _Replay:
    def __init__(self, bus: Bus, run_id: str) -> None:
        self.cursor, self.projection = Cursor(bus, run_id), RunProjection(run_id)
        self.lock = asyncio.Lock()

    async def read(self, up_to: float) -> None:
        async with aclosing(self.cursor.read()) as commits:
            async for commit in commits:
                for event in commit:
                    self.projection.apply(event)
                if self.cursor.bookmark.seq > up_to:
                    return

    def copy(self) -> Run:
        """A run that later events leave alone. They replace values, and never change one."""
        run = self.projection.sorted_run()
        nodes = [
            node.model_copy(update={"attempts": [each.model_copy() for each in node.attempts]})
            for node in run.nodes
        ]
        return run.model_copy(update={"nodes": nodes})


class WholeRuns:
    def __init__(self, bus: Bus, *, keeps: bool) -> None:
        self._bus, self._keeps = bus, keeps
        self._kept: OrderedDict[str, _Replay] = OrderedDict()
        """The least recently used comes first."""
        self._large_replay = asyncio.Lock()
        """Several at once would end no sooner, and could fill the memory."""

    async def get(self, run_id: str) -> Run:
        replay = self._kept.pop(run_id, None) or _Replay(self._bus, run_id)
        if self._keeps:
            self._kept[run_id] = replay
        try:
            async with replay.lock:
                return await self._extend(replay)
        except BaseException as error:
            if self._kept.get(run_id) is replay:
                del self._kept[run_id]
            if not isinstance(error, JournalChanged):
                raise
        finally:
            self._shrink()
        return await self.get(run_id)

    async def _extend(self, replay: _Replay) -> Run:
        limit = replay.cursor.bookmark.seq + _LARGE
        await call_bus(self._bus, lambda: replay.read(limit))
        if replay.cursor.bookmark.seq > limit:
            async with self._large_replay:
                await call_bus(self._bus, lambda: replay.read(math.inf))
        finish = replay.copy if self._keeps else replay.projection.sorted_run
        return await asyncio.to_thread(finish) if replay.cursor.bookmark.seq > _LARGE else finish()

    def _shrink(self) -> None:
        while sizes := sorted(each.cursor.bookmark.seq for each in self._kept.values()):
            if len(sizes) <= _KEPT_RUNS and sum(sizes[:-1]) <= _KEPT_EVENTS:
                return
            self._kept.popitem(last=False)

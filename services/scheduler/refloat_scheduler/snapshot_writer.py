"""Extends the snapshots of large runs in the background. No commit ever waits for it.

It reads the journal as any reader does, and shares nothing with the run's writer. So if it fails or
falls behind, the only harm is that reading the run takes longer.
"""

import asyncio
from contextlib import aclosing, suppress
from typing import Final

import structlog

from refloat.bus import snapshots
from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.cursor import Cursor, JournalChanged
from refloat.common import aio
from refloat.common.errors import Refused
from refloat.common.supervision import supervise
from refloat.protocol.events import Event, Reopening, RunStarted
from refloat.runs.models import RunSummary
from refloat.runs.outline import Outline
from refloat.service.computing import compute

_IDLE_TIMEOUT: Final = 300
"""Seconds without a commit after which a run's outline is dropped from memory."""
_STOPPING_TIMEOUT: Final = 2

log = structlog.get_logger()


class SnapshotWriter:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._runs: dict[str, tuple[_RunSnapshot, asyncio.Task[None]]] = {}

    def on_commit(self, run: RunSummary) -> None:
        if run.seq < snapshots.INTERVAL:
            return
        uid = run.run_uid
        if uid not in self._runs or self._runs[uid][1].done():
            self._runs = {key: each for key, each in self._runs.items() if not each[1].done()}
            snapshot = _RunSnapshot(self._bus, run.run_id, uid)
            self._runs[uid] = snapshot, supervise("the writing of a snapshot", snapshot.keep_up)
        self._runs[uid][0].note(run.seq, is_last=run.finished)

    async def stop(self) -> None:
        """Finish what is under way, if that is quick. A run that has ended gets no second turn."""
        for snapshot, _ in self._runs.values():
            snapshot.finish()
        if tasks := [task for _, task in self._runs.values()]:
            await asyncio.wait(tasks, timeout=_STOPPING_TIMEOUT)
            await aio.cancel_and_wait(*tasks)


class _RunSnapshot:
    def __init__(self, bus: Bus, run_id: str, run_uid: str) -> None:
        self._bus, self._run_id, self._run_uid = bus, run_id, run_uid
        self._stored = snapshots.Snapshots(bus, run_id, run_uid)
        self._loaded: tuple[snapshots.Snapshot, Cursor, int] | None = None
        """With the bus's count of reconnects, because a server that restarts may lose segments."""
        self._seq = 0
        self._is_last = False
        self._wake = asyncio.Event()

    def note(self, seq: int, *, is_last: bool) -> None:
        if is_last or seq // snapshots.INTERVAL != self._seq // snapshots.INTERVAL:
            self._wake.set()
        self._seq, self._is_last = seq, is_last

    def finish(self) -> None:
        self._is_last = True
        self._wake.set()

    async def keep_up(self) -> None:
        try:
            while True:
                seq = self._seq
                await aio.wait_for_event(self._wake, _IDLE_TIMEOUT)
                if not self._wake.is_set() and seq == self._seq:
                    return
                self._wake.clear()
                try:
                    await self._extend()
                except JournalChanged:
                    self._wake.set()
                except (*BUS_ERRORS, Refused) as error:
                    log.debug("a snapshot is left for later", run=self._run_id, error=repr(error))
                if self._is_last and not self._wake.is_set():
                    return
        finally:
            self._loaded = None

    async def _extend(self) -> None:
        loaded, self._loaded = self._loaded, None  # After any error it is loaded again.
        if await Cursor(self._bus, self._run_id).is_deleted(self._run_uid):
            return
        if loaded is None or loaded[2] != self._bus.reconnects:
            reconnects, snapshot = self._bus.reconnects, await self._stored.load()
            snapshot.outline.changes = []
            loaded = snapshot, Cursor(self._bus, self._run_id, snapshot.bookmarks[-1]), reconnects
        snapshot, cursor, _ = loaded
        async with aclosing(cursor.read()) as commits:
            async for commit in commits:
                end, interval = cursor.bookmark, snapshots.INTERVAL
                if end.run_uid != self._run_uid:
                    return
                await _apply(snapshot.outline, commit, end.position)
                if end.seq // interval > snapshot.bookmarks[-1].seq // interval:
                    try:
                        await self._stored.extend(snapshot, end)
                    finally:
                        await self._purge_if_deleted(cursor)
        self._loaded = loaded

    async def _purge_if_deleted(self, cursor: Cursor) -> None:
        """A delete is committed before its purge. So that or this removes a segment just stored."""
        with suppress(*BUS_ERRORS):
            if await cursor.is_deleted(self._run_uid):
                await self._stored.purge()
                raise JournalChanged


async def _apply(outline: Outline, commit: list[Event], position: int) -> None:
    def apply() -> None:
        for event in commit:
            outline.apply(event, position)

    if any(isinstance(event, Reopening | RunStarted) for event in commit):
        await compute(apply)  # One of these can change every node.
    else:
        apply()

"""The run index: a summary of each run, so that listing replays no journal."""

from collections.abc import AsyncIterator
from contextlib import suppress

from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.results import RunSummary


class Index:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def put(self, summary: RunSummary) -> None:
        """Store a summary, unless a later one is there: a paused scheduler may write late."""
        bucket = await self._bus.bucket(self._bus.topology.index_bucket)
        while True:
            revision = None
            with suppress(KeyNotFoundError):
                entry = await bucket.get(summary.run_id)
                stored, revision = (
                    RunSummary.model_validate_json(entry.value or b""),
                    entry.revision,
                )
                if stored.run_uid == summary.run_uid and stored.seq >= summary.seq:
                    return
            with suppress(KeyWrongLastSequenceError):
                await bucket.update(summary.run_id, to_json(summary), last=revision)
                return

    async def get(self, run_id: str) -> RunSummary | None:
        bucket = await self._bus.bucket(self._bus.topology.index_bucket)
        with suppress(KeyNotFoundError):
            return RunSummary.model_validate_json((await bucket.get(run_id)).value or b"")
        return None

    async def all(self) -> list[RunSummary]:
        latest = {summary.run_id: summary async for summary in self.changes(follow=False)}
        return list(latest.values())

    async def changes(self, *, follow: bool) -> AsyncIterator[RunSummary]:
        """Every summary, and with `follow` each later change until the connection is renewed."""
        bucket = await self._bus.bucket(self._bus.topology.index_bucket)
        reconnects, watcher = self._bus.reconnects, await bucket.watchall()
        try:
            while not follow or self._bus.reconnects == reconnects:
                try:
                    entry = await watcher.updates(timeout=1 if follow else 10)
                except TimeoutError:
                    if follow:
                        continue
                    raise
                if entry is None and not follow:
                    return
                if entry is not None and entry.value:
                    yield RunSummary.model_validate_json(entry.value)
        finally:
            with suppress(*BUS_ERRORS):
                await watcher.stop()

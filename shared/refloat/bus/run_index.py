"""The run index: a summary of each run, so that listing replays no journal."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Final

from nats.js.errors import KeyNotFoundError, NotFoundError
from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.bus.publisher import SequenceConflict
from refloat.bus.scan import scan, subscribed
from refloat.runs.models import RunSummary

_ASKED_AT_ONCE: Final = 32
_NEAR: Final = 256
_PAGE: Final = 256
_LARGEST_WINDOW: Final = 8192
_REMEMBERED: Final = 10_000


class RunIndex:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._stream = bus, f"KV_{bus.topology.index_bucket}"
        self._written: dict[str, tuple[int, RunSummary]] = {}
        """The last entry of each unfinished run, which saves reading it before the next."""

    async def put(self, summary: RunSummary) -> None:
        """Store a summary, unless a later one is there: a paused scheduler may write late."""
        name, run_id = self._bus.topology.index_bucket, summary.run_id
        revision, stored = self._written.pop(run_id, (0, None))
        while stored is None or (stored.started_at, stored.seq) < (summary.started_at, summary.seq):
            with suppress(SequenceConflict):
                revision = await self._bus.put(name, run_id, to_json(summary), revision)
                if not summary.finished and len(self._written) < _REMEMBERED:
                    self._written[run_id] = revision, summary
                return
            revision, stored = 0, None
            with suppress(KeyNotFoundError):
                entry = await (await self._bus.bucket(name)).get(run_id)
                revision, stored = (
                    entry.revision or 0,
                    RunSummary.model_validate_json(entry.value or b""),
                )

    async def get(self, run_id: str) -> RunSummary | None:
        bucket = await self._bus.bucket(self._bus.topology.index_bucket)
        with suppress(KeyNotFoundError):
            return RunSummary.model_validate_json((await bucket.get(run_id)).value or b"")
        return None

    async def remove(self, run_id: str, up_to: int) -> None:
        """Remove a summary unless it was written after the position `up_to`, for a new run.

        It leaves no tombstone, so the stream's messages are the runs.
        """
        bucket = self._bus.topology.index_bucket
        await self._bus.js.purge_stream(self._stream, up_to + 1, f"$KV.{bucket}.{run_id}")

    async def end(self) -> int:
        return await self._bus.end_of(self._stream)

    async def count(self) -> int:
        return (await self._bus.js.stream_info(self._stream)).state.messages

    async def latest(
        self, before: int | None = None
    ) -> AsyncGenerator[tuple[int, RunSummary], None]:
        """Those that last started or ended come first. Each has its position, for `before`."""
        state = (await self._bus.js.stream_info(self._stream)).state
        top = end = min(before or state.last_seq + 1, state.last_seq + 1)
        while state.messages and end > state.first_seq:
            # A consumer costs the more the more runs there are, so a first page does without.
            is_near = top - end < _NEAR
            width = _ASKED_AT_ONCE if is_near else min(4 * (top - end), _LARGEST_WINDOW)
            start = max(end - width, state.first_seq)
            found = await (self._pick(start, end) if is_near else self._read(start, end - start))
            for position, summary in reversed(found):
                if position < end:
                    yield position, summary
            end = start

    async def oldest(self) -> AsyncGenerator[RunSummary, None]:
        start = 1
        while found := await self._read(start, _PAGE):
            for _, summary in found:
                yield summary
            start = found[-1][0] + 1

    async def _pick(self, start: int, end: int) -> list[tuple[int, RunSummary]]:
        async def at(position: int) -> tuple[int, RunSummary] | None:
            with suppress(NotFoundError):  # A later summary of its run has replaced it.
                stored = await self._bus.js.get_msg(self._stream, position)
                return position, RunSummary.model_validate_json(stored.data or b"")
            return None

        return [*filter(None, await asyncio.gather(*map(at, range(start, end))))]

    async def _read(self, start: int, most: int) -> list[tuple[int, RunSummary]]:
        found = list[tuple[int, RunSummary]]()
        async with aclosing(scan(self._bus, self._stream, start, most)) as messages:
            async for message in messages:
                summary = RunSummary.model_validate_json(message.data)
                found.append((message.metadata.sequence.stream, summary))
                if len(found) == most:
                    break
        return found

    async def changes(self) -> AsyncGenerator[RunSummary, None]:
        """Each summary that is sent from now on, stored or not, until the connection is renewed."""
        reconnects, bucket = self._bus.reconnects, self._bus.topology.index_bucket
        async with subscribed(self._bus, f"$KV.{bucket}.*") as inbox:
            while self._bus.reconnects == reconnects:
                with suppress(TimeoutError):
                    yield RunSummary.model_validate_json((await inbox.next(2)).data)

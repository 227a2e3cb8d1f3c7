"""The run index: a bucket with a summary of each run, so that listing runs replays no journal.

The scheduler writes a run's summary whenever the list of runs would show it differently. The
bucket keeps only the latest value of each key, so its stream holds one message for each run, in the
order in which the runs last changed. Listing reads that stream by position.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Final

from nats.js.errors import KeyNotFoundError, NotFoundError
from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.bus.lookup import if_found
from refloat.bus.publisher import SequenceConflict
from refloat.bus.scan import scan, subscribed
from refloat.runs.listing import Row
from refloat.runs.models import ListedRun

_GET_RANGE: Final = 256
"""How many of the newest positions a listing fetches with single gets, before it uses a scan."""
_CONCURRENT_GETS: Final = 32
_MAX_SCAN_WIDTH: Final = 8192
_PAGE: Final = 256
_MAX_CACHED: Final = 10_000
_SEVERAL_PROJECTS: Final = "several-projects"


class RunIndex:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._stream = f"KV_{bus.topology.index_bucket}"
        self._written: dict[str, tuple[int, ListedRun]] = {}
        """The revision and summary last written for each unfinished run. It saves `put` a read."""

    async def put(self, summary: ListedRun) -> None:
        """Store a summary, unless a later one is there: a paused scheduler may write late."""
        bucket = self._bus.topology.index_bucket
        run_id = summary.run_id
        revision, stored = self._written.pop(run_id, (0, None))
        # `started_at` is compared first, because a new run with the same id starts `seq` anew.
        while stored is None or (stored.started_at, stored.seq) < (summary.started_at, summary.seq):
            with suppress(SequenceConflict):
                revision = await self._bus.put(bucket, run_id, to_json(summary), revision)
                if not summary.finished and len(self._written) < _MAX_CACHED:
                    self._written[run_id] = revision, summary
                return
            revision, stored = 0, None
            with suppress(KeyNotFoundError):
                entry = await (await self._bus.bucket(bucket)).get(run_id)
                revision = entry.revision or 0
                stored = ListedRun.model_validate_json(entry.value or b"")

    async def correct(self, summary: ListedRun, check: Callable[[], Awaitable[None]]) -> None:
        """Store a summary even in place of a later one, which a journal that lost its end leaves.

        `check` must raise unless the summary is current. It is called after the index has been
        read, so this cannot overwrite what a newer commit has written.
        """
        bucket, revision = self._bus.topology.index_bucket, 0
        with suppress(KeyNotFoundError):
            entry = await (await self._bus.bucket(bucket)).get(summary.run_id)
            revision, stored = (
                entry.revision or 0,
                ListedRun.model_validate_json(entry.value or b""),
            )
            # Between its start and its end, a run's summary is not written for each event.
            is_behind = not summary.finished and stored.seq <= summary.seq
            if stored == summary.model_copy(update={"seq": stored.seq} if is_behind else {}):
                return
        await check()
        self._written.pop(summary.run_id, None)
        with suppress(SequenceConflict):
            await self._bus.put(bucket, summary.run_id, to_json(summary), revision)

    async def get(self, run_id: str) -> ListedRun | None:
        bucket = await self._bus.bucket(self._bus.topology.index_bucket)
        with suppress(KeyNotFoundError):
            return ListedRun.model_validate_json((await bucket.get(run_id)).value or b"")
        return None

    async def remove(self, run_id: str, up_to: int) -> None:
        """Remove a run's summary, unless its position is after `up_to`.

        A later summary is that of a new run with the same id. Unlike a bucket's own delete, a purge
        leaves no tombstone, so the stream keeps exactly one message for each run.
        """
        bucket = self._bus.topology.index_bucket
        await self._bus.js.purge_stream(self._stream, up_to + 1, f"$KV.{bucket}.{run_id}")

    async def end(self) -> int:
        """The position of the latest summary."""
        return await self._bus.last_position(self._stream)

    async def note_second_project(self) -> None:
        """Call this before a run of another project than the default one is stored."""
        await self._bus.put(self._bus.topology.claims_bucket, _SEVERAL_PROJECTS, b"1")

    async def count(self) -> int | None:
        """How many runs the default project has, or None if the index may have others too."""
        if await self._bus.get_from_leader(self._bus.topology.claims_bucket, _SEVERAL_PROJECTS):
            return None
        return (await self._bus.js.stream_info(self._stream)).state.messages

    async def latest(self, before: int | None = None) -> AsyncGenerator[Row, None]:
        """Yield each entry, starting with the run that changed last.

        To continue a listing, pass the last position that it gave as `before`.
        """
        state = (await self._bus.js.stream_info(self._stream)).state
        top = end = min(before or state.last_seq + 1, state.last_seq + 1)
        # A stream can only be read forwards, so go back in windows and reverse each of them.
        while state.messages and end > state.first_seq:
            # Creating a consumer gets slower as the index grows, so a first page does without one.
            if top - end < _GET_RANGE:
                start = max(end - _CONCURRENT_GETS, state.first_seq)
                found = await self._get_each(start, end)
            else:
                width = min(4 * (top - end), _MAX_SCAN_WIDTH)
                start = max(end - width, state.first_seq)
                found = await self._scan(start, end - start)
            for row in reversed(found):
                if row.position < end:  # Where the window has gaps, a scan reads past its end.
                    yield row
            end = start

    async def oldest(self) -> AsyncGenerator[ListedRun, None]:
        """Yield each summary, starting with the run that has been unchanged for longest."""
        start = 1
        while found := await self._scan(start, _PAGE):
            for row in found:
                yield row.run
            start = found[-1].position + 1

    async def after(self, position: int, end: int) -> AsyncGenerator[Row, None]:
        """Yield the entries that were written after a position. `end` is about the last one."""
        stream = self._stream
        if end - position > _CONCURRENT_GETS:
            async with aclosing(scan(self._bus, stream, position + 1, _MAX_SCAN_WIDTH)) as messages:
                async for message in messages:
                    yield Row(message.metadata.sequence.stream, message.data)
            return
        while stored := await if_found(self._bus.js.get_msg(stream, position + 1, ">", next=True)):
            position = stored.seq or 0
            yield Row(position, stored.data or b"")

    async def _get_each(self, start: int, end: int) -> list[Row]:
        async def at(position: int) -> Row | None:
            with suppress(NotFoundError):  # A later summary of its run has replaced it.
                return Row(
                    position, (await self._bus.js.get_msg(self._stream, position)).data or b""
                )
            return None

        return list(filter(None, await asyncio.gather(*map(at, range(start, end)))))

    async def _scan(self, start: int, most: int) -> list[Row]:
        found = list[Row]()
        async with aclosing(scan(self._bus, self._stream, start, most)) as messages:
            async for message in messages:
                found.append(Row(message.metadata.sequence.stream, message.data))
                if len(found) == most:
                    break
        return found

    async def changes(self) -> AsyncGenerator[ListedRun, None]:
        """Yield each summary that is published from now on, even one that the bucket rejects.

        It ends after a reconnect, because summaries may have been missed by then.
        """
        reconnects = self._bus.reconnects
        bucket = self._bus.topology.index_bucket
        async with subscribed(self._bus, f"$KV.{bucket}.*") as inbox:
            while self._bus.reconnects == reconnects:
                with suppress(TimeoutError):
                    yield ListedRun.model_validate_json((await inbox.next(2)).data)

"""The run index: a summary of each run, so that listing replays no journal."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Final

from nats.js import api
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError
from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.results import RunSummary

_FIRST_WINDOW: Final = 256
_LARGEST_WINDOW: Final = 8192


class Index:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._stream = bus, f"KV_{bus.topology.index_bucket}"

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
                if (stored.started_at, stored.seq) >= (summary.started_at, summary.seq):
                    return
            with suppress(KeyWrongLastSequenceError):
                await bucket.update(summary.run_id, to_json(summary), last=revision)
                return

    async def get(self, run_id: str) -> RunSummary | None:
        bucket = await self._bus.bucket(self._bus.topology.index_bucket)
        with suppress(KeyNotFoundError):
            return RunSummary.model_validate_json((await bucket.get(run_id)).value or b"")
        return None

    async def remove(self, run_id: str) -> None:
        """It leaves no tombstone, so the stream's messages are the runs."""
        bucket = self._bus.topology.index_bucket
        await self._bus.js.purge_stream(self._stream, subject=f"$KV.{bucket}.{run_id}")

    async def count(self) -> int:
        return (await self._bus.js.stream_info(self._stream)).state.messages

    async def latest(
        self, before: int | None = None
    ) -> AsyncGenerator[tuple[int, RunSummary], None]:
        """Those that last started or ended come first. Each has its position, for `before`."""
        state = (await self._bus.js.stream_info(self._stream)).state
        end, width = min(before or state.last_seq + 1, state.last_seq + 1), _FIRST_WINDOW
        while state.messages and end > state.first_seq:
            start = max(end - width, state.first_seq)
            for position, summary in reversed(await self._read(start, end - start)):
                if position < end:
                    yield position, summary
            end, width = start, min(width * 4, _LARGEST_WINDOW)

    async def oldest(self) -> AsyncGenerator[RunSummary, None]:
        start = 1
        while found := await self._read(start, _FIRST_WINDOW):
            for _, summary in found:
                yield summary
            start = found[-1][0] + 1

    async def _read(self, start: int, most: int) -> list[tuple[int, RunSummary]]:
        js, nc = self._bus.js, self._bus.nc
        consumer = await js.add_consumer(
            self._stream,
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=start,
            ack_policy=api.AckPolicy.ALL,
            max_ack_pending=-1,
            inactive_threshold=30,
            mem_storage=True,
            num_replicas=1,
        )
        inbox, found = nc.new_inbox(), list[tuple[int, RunSummary]]()
        replies = await nc.subscribe(inbox)
        try:
            request = to_json({"batch": most, "no_wait": True})
            await nc.publish(
                f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{consumer.name}", request, inbox
            )
            while len(found) < most and (message := await replies.next_msg(10)).reply:
                found.append(
                    (message.metadata.sequence.stream, RunSummary.model_validate_json(message.data))
                )
                if not message.metadata.num_pending:
                    break
        finally:
            with suppress(*BUS_ERRORS):
                await replies.unsubscribe()
                await js.delete_consumer(self._stream, consumer.name)
        return found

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

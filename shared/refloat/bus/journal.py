"""A run's journal: one subject, one message per commit, appended to only with a fence."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Final

from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from refloat.bus.connection import Bus, parse, read_json
from refloat.bus.publisher import SequenceConflict
from refloat.bus.scan import scan
from refloat.protocol.events import Event

_FEW: Final = 32
"""With more events than this to read, a consumer costs less than asking for each commit."""
_BATCH: Final = 64


class Journal:
    """A cursor. `position` is the stream sequence of the last commit read or written."""

    def __init__(self, bus: Bus, run_id: str, seq: int = 0, position: int = 0) -> None:
        """To begin further on, give the last `seq` of the commit at `position`."""
        self.position = position
        self.is_at_end = False
        """While it is read, whether the commit in hand is the last."""
        self.exists = False
        """As of the last `read`."""
        self._seq = seq
        self._uid: str | None = None
        self._bus = bus
        self._stream = bus.topology.journal_stream
        self._subject = bus.topology.journal(run_id)

    async def read(self) -> AsyncGenerator[list[Event], None]:
        """Each commit after the cursor, up to the end as it is now."""
        last = await self._last()
        self.exists, self.is_at_end = last is not None, False
        if last is None or (end := last.seq or 0) <= self.position:
            return
        final = await self._events(last.data)
        if final[0].run_uid != self._uid and self._uid is not None:  # The id is a new run's.
            self._seq = 0
        self._uid = final[0].run_uid
        missing = final[0].seq - self._seq - 1
        async with aclosing(self._stored(end, missing)) as stored:
            async for position, data in stored:
                yield (commit := await self._events(data))
                self.position, self._seq = position, commit[-1].seq
        if self._seq != final[0].seq - 1:  # It has just been deleted.
            if await self.end():
                raise ConnectionError(f"{self._subject} changed while it was read")
            self.exists = False
            return
        self.is_at_end = True
        yield final
        self.position, self._seq = end, final[-1].seq

    async def _stored(
        self, end: int, missing: int
    ) -> AsyncGenerator[tuple[int, bytes | None], None]:
        """The commits between the cursor and `end`, which hold `missing` events."""
        bus, start, wanted = self._bus, self.position + 1, self._seq + missing
        if missing > _FEW:
            async with aclosing(scan(bus, self._stream, start, _BATCH, self._subject)) as messages:
                async for message in messages:
                    if (position := message.metadata.sequence.stream) >= end:
                        return
                    yield position, message.data
        # A consumer may be served by a replica that lags, so the leader is asked for the rest.
        with suppress(NotFoundError):
            while self._seq != wanted:
                one = await bus.js.get_msg(
                    self._stream, self.position + 1, self._subject, next=True
                )
                if (position := one.seq or end) >= end:
                    return
                yield position, one.data

    async def _events(self, data: bytes | None) -> list[Event]:
        commit = read_json(data or b"")["events"]
        events = [
            parse(await self._bus.fetch_stored(fields) if "stored" in fields else fields)
            for fields in commit
        ]
        return [event for event in events if isinstance(event, Event)]

    async def append(self, events: list[bytes]) -> None:
        """Commit encoded events. Raises Overtaken if the cursor is not at the end."""
        data = b'{"events":[' + b",".join(events) + b"]}"
        # The server looks for a repeated id before it checks the fence, so no id may ever repeat.
        self.position = await (
            await self._bus.post(
                self._subject, data, message_id=secrets.token_hex(16), after=self.position
            )
        )
        self._seq += len(events)

    async def purge(self) -> None:
        """Up to the cursor only, since a new run may have the same id by now."""
        await self._bus.js.purge_stream(self._stream, self.position + 1, self._subject)

    async def check_current(self) -> None:
        if await self.end() != self.position:
            raise SequenceConflict

    async def end(self) -> int:
        """The position of the last commit, or 0 if there is none."""
        last = await self._last()
        return (last and last.seq) or 0

    async def run_uid(self) -> str | None:
        """Of the run that has the id at present."""
        last = await self._last()
        return read_json(last.data or b"")["events"][0]["run_uid"] if last else None

    async def _last(self) -> RawStreamMsg | None:
        try:
            # Not a direct get: only the stream's leader is sure to know.
            return await self._bus.js.get_last_msg(self._stream, self._subject)
        except NotFoundError as error:
            if "stream not found" in (error.description or ""):
                raise
            return None

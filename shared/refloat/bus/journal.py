"""Reads and appends to a run's journal, which is one subject with one message for each commit.

Every append is a compare-and-swap (the *fence*): NATS stores a commit only if it names the position
of the journal's last one. If two schedulers write to the same run, one gets SequenceConflict.
"""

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

_SCAN_THRESHOLD: Final = 32
"""With more events than this to read, a consumer costs less than one request for each commit."""
_SCAN_BATCH: Final = 64


class Journal:
    """A cursor in one run's journal. `position` is that of the last commit read or written."""

    def __init__(self, bus: Bus, run_id: str, seq: int = 0, position: int = 0) -> None:
        """To start after a known commit, give its `position` and the `seq` of its last event."""
        self.position = position
        self.is_at_end = False
        """During a `read`, whether the commit that was just yielded is the last one."""
        self.exists = False
        """Whether the last `read` found a journal."""
        self._seq = seq
        self._uid: str | None = None
        self._bus = bus
        self._stream = bus.topology.journal_stream
        self._subject = bus.topology.journal(run_id)

    async def read(self) -> AsyncGenerator[list[Event], None]:
        """Yield the events of each commit after the cursor, up to the journal's present end.

        The last commit is fetched first. Its `seq` says how many events lie before it, which
        decides how to read them and shows afterwards whether any is missing.
        """
        last = await self._last_commit()
        self.exists = last is not None
        self.is_at_end = False
        if last is None or (end := last.seq or 0) <= self.position:
            return
        final = await self._decode(last.data)
        if final[0].run_uid != self._uid and self._uid is not None:
            self._seq = 0  # The run was deleted, and a new run has its id.
        self._uid = final[0].run_uid
        missing = final[0].seq - self._seq - 1
        async with aclosing(self._commits_before(end, missing)) as commits:
            async for position, data in commits:
                commit = await self._decode(data)
                yield commit
                self.position, self._seq = position, commit[-1].seq
        if self._seq != final[0].seq - 1:  # Events are missing, so the run has just been deleted.
            if await self.end():
                raise ConnectionError(f"{self._subject} changed while it was read")
            self.exists = False
            return
        self.is_at_end = True
        yield final
        self.position, self._seq = end, final[-1].seq

    async def _commits_before(
        self, end: int, missing: int
    ) -> AsyncGenerator[tuple[int, bytes | None], None]:
        """Yield the commits between the cursor and `end`, which hold `missing` events.

        The caller must move the cursor past each commit before it asks for the next.
        """
        wanted_seq = self._seq + missing
        if missing > _SCAN_THRESHOLD:
            messages = scan(self._bus, self._stream, self.position + 1, _SCAN_BATCH, self._subject)
            async with aclosing(messages):
                async for message in messages:
                    if (position := message.metadata.sequence.stream) >= end:
                        return
                    yield position, message.data
        # A consumer may be served by a replica that lags, so the leader is asked for the rest.
        with suppress(NotFoundError):
            while self._seq != wanted_seq:
                stored = await self._bus.js.get_msg(
                    self._stream, self.position + 1, self._subject, next=True
                )
                if (position := stored.seq or end) >= end:
                    return
                yield position, stored.data

    async def _decode(self, data: bytes | None) -> list[Event]:
        commit = read_json(data or b"")["events"]
        events = [
            parse(await self._bus.fetch_stored(fields) if "stored" in fields else fields)
            for fields in commit
        ]
        return [event for event in events if isinstance(event, Event)]

    async def append(self, events: list[bytes]) -> None:
        """Commit encoded events. Raises SequenceConflict if the cursor is not at the end."""
        data = b'{"events":[' + b",".join(events) + b"]}"
        # The id is random, because the server checks for a duplicate id before it checks the fence.
        # With another writer's id, a commit would be dropped and yet reported as stored.
        ack = await self._bus.post(
            self._subject, data, message_id=secrets.token_hex(16), after=self.position
        )
        self.position = await ack
        self._seq += len(events)

    async def purge(self) -> None:
        """Remove the commits up to the cursor. Any later ones are a new run's, with the same id."""
        await self._bus.js.purge_stream(self._stream, self.position + 1, self._subject)

    async def check_current(self) -> None:
        """Raise SequenceConflict unless the cursor is at the journal's end."""
        if await self.end() != self.position:
            raise SequenceConflict

    async def end(self) -> int:
        """The position of the last commit, or 0 if there is none."""
        last = await self._last_commit()
        return (last and last.seq) or 0

    async def run_uid(self) -> str | None:
        """The uid of the run that has this id at present, or None if there is no such run."""
        last = await self._last_commit()
        return read_json(last.data or b"")["events"][0]["run_uid"] if last else None

    async def _last_commit(self) -> RawStreamMsg | None:
        try:
            # This asks the stream's leader. A direct get could be answered by a replica that lags.
            return await self._bus.js.get_last_msg(self._stream, self._subject)
        except NotFoundError as error:
            if "stream not found" in (error.description or ""):
                raise
            return None

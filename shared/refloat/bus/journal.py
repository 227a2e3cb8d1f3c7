"""Reads and appends to a run's journal, which is one subject with one message for each commit.

Every append is a compare-and-swap (the *fence*): NATS stores a commit only if it names the position
of the journal's last one. If two schedulers write to the same run, one gets SequenceConflict.
"""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Final

from nats.js.api import RawStreamMsg

from refloat.bus.connection import Bus, Malformed, read_json
from refloat.bus.large_values import Recent
from refloat.bus.lookup import if_found
from refloat.bus.publisher import SequenceConflict
from refloat.bus.scan import scan
from refloat.common import limits
from refloat.common.model import Json
from refloat.protocol.events import Event

_SCAN_THRESHOLD: Final = 32
"""With more events than this to read, a consumer costs less than one request for each commit."""
_SCAN_BATCH: Final = 64
_KNOWN_BYTES: Final = 256 * limits.MIB
"""How much of its large values a cursor remembers. Its reader mostly keeps the same objects."""


class JournalWentBack(Malformed):
    """The commit at the cursor is gone or is now another, because the stream was rolled back.

    What was read so far may never have happened. Drop it, and read again with a new cursor.
    """


class Journal:
    """A cursor in one run's journal. `position` is that of the last commit read or written."""

    def __init__(self, bus: Bus, run_id: str, seq: int = 0, position: int = 0) -> None:
        """To start after a known commit, give its `position` and the `seq` of its last event."""
        self.position = position
        self.is_at_end = False
        """During a `read`, whether the commit that was just yielded is the last one."""
        self.exists = False
        """Whether the last `read` found a journal."""
        self.length = 0
        """About how many events the last `read` found."""
        self._seq = seq
        self._uid: str | None = None
        self._checksum: int | None = None
        """That of the commit at the cursor, if this cursor has read or written it."""
        self._known: Recent[Json] = Recent(_KNOWN_BYTES)
        self._bus = bus
        self._run_id = run_id
        self._stream = bus.topology.journal_stream
        self._subject = bus.topology.journal(run_id)

    async def read(self) -> AsyncGenerator[list[Event], None]:
        """Yield the events of each commit after the cursor, up to the journal's present end.

        Raises Malformed for a gap or an unreadable commit, and JournalWentBack. The events of one
        cursor share their large values, so a reader must not change a value in place.
        """
        last = await self._last_commit()
        self.exists = last is not None
        self.is_at_end = False
        if last is None:
            return
        try:
            async with aclosing(self._read_up_to(last)) as commits:
                async for commit in commits:
                    yield commit
        except Malformed:
            # Commits and blobs also go missing when the run is deleted during the read.
            if (uid := await self.run_uid()) is None:
                self.exists = False
            elif uid != self._events_in(last.data)[0]["run_uid"]:
                raise ConnectionError(f"{self._subject} changed while it was read") from None
            else:
                raise

    async def _read_up_to(self, last: RawStreamMsg) -> AsyncGenerator[list[Event], None]:
        """The `seq` in the last commit says how many events lie before it, and so how to read."""
        end = last.seq or 0
        if end == self.position and hash(last.data) == self._checksum:
            return
        first = self._events_in(last.data)[0]
        await self._check_cursor(last, first["run_uid"])
        self._uid, self.length = first["run_uid"], first["seq"]
        if end == self.position:
            return
        async with aclosing(self._commits_before(end, first["seq"] - self._seq - 1)) as commits:
            async for position, data in commits:
                commit = await self._decode(data)
                yield commit
                self.position, self._seq, self._checksum = position, commit[-1].seq, hash(data)
        commit = await self._decode(last.data)
        self.is_at_end = True
        yield commit
        self.position, self._seq, self._checksum = end, commit[-1].seq, hash(last.data)

    async def _check_cursor(self, last: RawStreamMsg, uid: str) -> None:
        """Raise JournalWentBack, or start again if the run was deleted and a new one has its id."""
        if not self.position:
            return
        if self._uid in (None, uid):
            at = last if last.seq == self.position else await self._commit_from(self.position)
            if at and at.seq == self.position and self._is_at_cursor(at.data):
                return
            # Without the uid, a new run shows in that its journal begins after the cursor.
            start = await self._commit_from(1)
            if self._uid or not start or (start.seq or 0) <= self.position:
                message = f"the journal of run {self._run_id} has lost events that were read before"
                raise JournalWentBack(message)
        self.position, self._seq, self._checksum = 0, 0, None

    def _is_at_cursor(self, data: bytes | None) -> bool:
        if self._checksum is None:
            return bool(self._events_in(data)[-1]["seq"] == self._seq)
        return hash(data) == self._checksum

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
        while self._seq < wanted_seq and (stored := await self._commit_from(self.position + 1)):
            if (position := stored.seq or end) >= end:
                return
            yield position, stored.data

    async def _decode(self, data: bytes | None) -> list[Event]:
        """Return the events of the commit that must come next."""
        events: list[Event] = []
        for seq, fields in enumerate(self._events_in(data), self._seq + 1):
            if fields["seq"] != seq or fields["run_uid"] != self._uid:
                raise Malformed(f"the journal of run {self._run_id} has lost its event {seq}")
            try:
                if not isinstance(event := await self._bus.restore(fields, self._known), Event):
                    raise Malformed(f"a {event.type} is not an event")
            except Malformed as error:
                raise Malformed(f"event {seq} of run {self._run_id} is damaged: {error}") from None
            events.append(event)
        return events

    def _events_in(self, data: bytes | None) -> list[Json]:
        """The stored fields of a commit's events, which all have a `seq` and a `run_uid`."""
        with suppress(Malformed, LookupError, TypeError):
            events: list[Json] = read_json(data or b"")["events"]
            if events and all(type(e["seq"]) is int and type(e["run_uid"]) is str for e in events):
                return events
        raise Malformed(f"the journal of run {self._run_id} has a commit that cannot be read")

    async def append(self, events: list[bytes]) -> None:
        """Commit encoded events. Raises SequenceConflict if the cursor is not at the end."""
        data = b'{"events":[' + b",".join(events) + b"]}"
        # The id is random, because the server checks for a duplicate id before it checks the fence.
        # With another writer's id, a commit would be dropped and yet reported as stored.
        ack = await self._bus.post(
            self._subject, data, message_id=secrets.token_hex(16), after=self.position
        )
        self.position, self._checksum = await ack, hash(data)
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
        return self._events_in(last.data)[0]["run_uid"] if last else None

    async def _commit_from(self, position: int) -> RawStreamMsg | None:
        """The first commit at this position or after it."""
        return await if_found(
            self._bus.js.get_msg(self._stream, position, self._subject, next=True)
        )

    async def _last_commit(self) -> RawStreamMsg | None:
        # This asks the stream's leader. A direct get could be answered by a replica that lags.
        return await if_found(self._bus.js.get_last_msg(self._stream, self._subject))

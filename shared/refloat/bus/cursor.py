"""Reads a journal for those who keep what they have read, and notices if the journal changes.

A journal normally only grows. But its run can be deleted, and after a power cut its stream can go
back, so that positions and `seq`s are used again for other events. A `Bookmark` therefore also has
the time of its event, and is checked against the journal before anything is read on from it.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Final, NamedTuple, Self

from nats.js.api import RawStreamMsg

from refloat.bus.connection import Bus, Malformed, read_json
from refloat.bus.journal import Journal
from refloat.bus.large_values import Recent
from refloat.bus.lookup import if_found
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.protocol.commands import no_such_run
from refloat.protocol.events import Event
from refloat.runs.outline import Place

_CONCURRENT_GETS: Final = 32
_KNOWN_BYTES: Final = 256 * limits.MIB
"""Up to this much, the events of one read share a large value, and do not each get a copy."""
_IDENTIFYING: Final = {"type", "run_uid", "seq"}


class JournalChanged(Exception):
    """What was read earlier is no longer in the journal, so the reader must start again."""


class Bookmark(NamedTuple):
    """The place after a commit, with its last event's fields. The default is a journal's start."""

    position: int = 0
    seq: int = 0
    run_uid: str = ""
    time: datetime | None = None

    @classmethod
    def after(cls, event: Event, position: int) -> Self:
        return cls(position, event.seq, event.run_uid, event.time)


class Cursor:
    def __init__(self, bus: Bus, run_id: str, start: Bookmark | None = None) -> None:
        self.bookmark = start or Bookmark()
        """It moves past a commit just before that is yielded."""
        self._bus, self._run_id = bus, run_id
        self._stream, self._subject = bus.topology.journal_stream, bus.topology.journal(run_id)

    async def read(self) -> AsyncGenerator[list[Event], None]:
        """Yield each commit after the bookmark. Other tasks get a turn between two of them.

        Raises JournalChanged, or Refused if there is no journal or it is damaged.
        """
        while True:
            # A server that has restarted may have another journal than the read began with.
            reconnects = self._bus.reconnects
            try:
                async with aclosing(self._commits()) as commits:
                    async for commit, position in commits:
                        if reconnects != self._bus.reconnects:
                            break
                        self._move_past(commit, position)
                        yield commit
                        await asyncio.sleep(0)
                    else:
                        return
            except Malformed as error:
                if reconnects == self._bus.reconnects:
                    raise await self._reason_for(error) from None

    async def _commits(self) -> AsyncGenerator[tuple[list[Event], int], None]:
        if not await self.holds(self.bookmark):
            await self.end()  # It raises if the run is gone.
            raise JournalChanged
        journal = Journal(self._bus, self._run_id, self.bookmark.seq, self.bookmark.position)
        # A journal tells a commit's position only when it is asked for the next.
        previous: list[Event] = []
        async with aclosing(journal.read()) as commits:
            async for commit in commits:
                if previous:
                    yield previous, journal.position
                previous = commit
        if not journal.exists:
            raise no_such_run(self._run_id)
        if previous:
            yield previous, journal.position

    async def end(self) -> Bookmark:
        """The place after the journal's last commit. Raises Refused if there is no journal."""
        if (last := await self._last_commit()) is None:
            raise no_such_run(self._run_id)
        if end := _bookmark(last):
            return end
        raise self._damaged("its last commit cannot be read")

    async def is_deleted(self, run_uid: str) -> bool:
        """Whether this run is gone, or its delete has been committed."""
        last = await self._last_commit()
        return last is None or any(
            each["run_uid"] != run_uid or each["type"] == "RunDeleteRequested"
            for each in _fields(last)
        )

    async def holds(self, bookmark: Bookmark) -> bool:
        """Whether the journal still has the commit that a bookmark was made from."""
        if not bookmark.position:
            return True
        commit = await self._commit_at(bookmark.position)
        return commit is not None and _bookmark(commit) == bookmark

    async def events_at(self, places: Iterable[Place]) -> AsyncGenerator[Event, None]:
        """Yield just these events. Raises JournalChanged if one is not in its place."""
        wanted: dict[int, set[int]] = {}
        for seq, position in places:
            wanted.setdefault(position, set()).add(seq)
        positions, known = sorted(wanted), Recent[Json](_KNOWN_BYTES)
        for start in range(0, len(positions), _CONCURRENT_GETS):
            batch = positions[start : start + _CONCURRENT_GETS]
            commits = await asyncio.gather(*map(self._commit_at, batch))
            for position, commit in zip(batch, commits, strict=True):
                stored = _fields(commit) if commit else []
                found = [each for each in stored if each["seq"] in wanted[position]]
                if len(found) != len(wanted[position]):
                    raise JournalChanged
                for fields in found:
                    try:
                        event = await self._bus.restore(fields, known)
                    except Malformed as error:
                        raise await self._reason_for(error) from None
                    assert isinstance(event, Event)
                    yield event
                await asyncio.sleep(0)

    async def _reason_for(self, error: Malformed) -> Exception:
        """What to raise if an event cannot be read, which need not mean that it is damaged."""
        if not await self.holds(self.bookmark):
            return JournalChanged()
        if await self.is_deleted((await self.end()).run_uid):  # Its blobs go before its journal.
            return no_such_run(self._run_id)
        return self._damaged(str(error))

    def _damaged(self, reason: str) -> Refused:
        fix = f"Restore the server's data, or remove the run with `refloat delete {self._run_id}`."
        return Refused("store", f"run {self._run_id} cannot be read: {reason}. {fix}")

    def _move_past(self, commit: list[Event], position: int) -> None:
        first, before = commit[0], self.bookmark
        if first.seq != before.seq + 1 or before.run_uid not in ("", first.run_uid):
            raise Malformed(f"its journal has lost event {before.seq + 1}")
        self.bookmark = Bookmark.after(commit[-1], position)

    async def _last_commit(self) -> RawStreamMsg | None:
        return await if_found(self._bus.js.get_last_msg(self._stream, self._subject))

    async def _commit_at(self, position: int) -> RawStreamMsg | None:
        commit = await if_found(self._bus.js.get_msg(self._stream, position))
        return commit if commit and commit.subject == self._subject else None


def _fields(commit: RawStreamMsg) -> list[Json]:
    """A commit's events as they are stored. Even a large one has its envelope's fields there."""
    with suppress(Malformed, LookupError, TypeError, AttributeError):
        return [e for e in read_json(commit.data or b"")["events"] if e.keys() >= _IDENTIFYING]
    return []


def _bookmark(commit: RawStreamMsg) -> Bookmark | None:
    with suppress(IndexError, ValueError):
        last = _fields(commit)[-1]
        stamp = {name: last[name] for name in (*_IDENTIFYING, "time") if name in last}
        return Bookmark.after(Event.model_validate(stamp), commit.seq or 0)
    return None

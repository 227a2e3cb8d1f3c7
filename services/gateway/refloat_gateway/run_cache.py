"""Keeps the most recently requested runs in memory, so that a request replays no whole journal.

A cached run is never stale. Each request first reads the commits that its journal has gained since
the last request, and notices if the run was deleted or its id was given to a new run.

A run's size is taken to be that of its events as JSON, which its memory is roughly in step with.
"""

import asyncio
import bisect
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Final

from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.journal import Journal
from refloat.client.following import Bookmark, RunFollower
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.protocol.commands import check_run_id, no_such_run
from refloat.protocol.events import Event
from refloat_gateway.run_details import RunDetails

_MAX_BYTES: Final = 64 * limits.MIB
"""The size of the cached runs, apart from the largest.

If that one counted, a request for any other run would drop it, and it would be replayed each time.
"""
_EMPTY_BYTES: Final = 16 * limits.KIB
"""What an entry counts as before its first event."""


@dataclass
class _Entry:
    details: RunDetails
    journal: Journal
    commit_starts: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)])
    """For each commit, the `seq` and the position just before it. A follower can start there."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Lets one request at a time move the journal's cursor."""
    size: int = _EMPTY_BYTES

    def apply(self, commit: list[Event]) -> None:
        """Take in the commit after the journal's cursor, unless that has been done."""
        for event in commit:
            if event.run_uid != self.details.run.run_uid:  # A new run has this id.
                self.details = RunDetails(event.run_id)
                self.commit_starts, self.size = [(0, 0)], _EMPTY_BYTES
            if event.seq == self.details.run.seq + 1:
                if event is commit[0]:
                    # The cursor moves past a commit only after it has been handled.
                    self.commit_starts.append((event.seq - 1, self.journal.position))
                self.details.apply(event)
                self.size += len(to_json(event))

    def bookmark(self, after: int) -> Bookmark:
        """The latest place from which a follower sees every event after the `seq` `after`."""
        index = bisect.bisect_right(self.commit_starts, after, key=lambda start: start[0]) - 1
        seq, position = self.commit_starts[index]
        return Bookmark(seq, position, self.details.run.run_uid)


class RunCache:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        """The least recently used comes first."""

    async def details(self, run_id: str) -> RunDetails:
        """The run as it is now. Raises Refused if there is none."""
        return (await self._refresh(run_id)).details

    async def follow(
        self, run_id: str, after: int = 0, *, stay: bool = False, stop: asyncio.Event | None = None
    ) -> AsyncGenerator[Event | None, None]:
        """The events of a `RunFollower` that starts as late in the journal as it can.

        If the run is deleted or the connection is closed, the events just end. An HTTP response
        that has begun has no way to report an error.
        """
        start = (await self._refresh(run_id)).bookmark(after)
        follower = RunFollower(
            self._bus, run_id, interactive=False, start=start, after=after, stay=stay, stop=stop
        )
        with suppress(Refused, *BUS_ERRORS):
            async with aclosing(follower.events()) as followed:
                async for event in followed:
                    yield event

    async def _refresh(self, run_id: str) -> _Entry:
        entry = self._entries.pop(check_run_id(run_id), None)
        size_before = entry.size if entry else 0
        if entry is None:
            entry = _Entry(RunDetails(run_id), Journal(self._bus, run_id))
        self._entries[run_id] = entry
        async with entry.lock:
            try:
                async for commit in entry.journal.read():
                    entry.apply(commit)
                    # Commits come in batches, which would hold up the other requests.
                    await asyncio.sleep(0)
                if not entry.journal.exists:
                    self._entries.pop(run_id, None)
                    raise no_such_run(run_id)
            finally:
                if entry.size > size_before:
                    self._shrink()
        return entry

    def _shrink(self) -> None:
        """Drop the least recently used runs until the rest fit. One that is being read stays."""
        sizes = sorted(entry.size for entry in self._entries.values())
        total = sum(sizes)
        for run_id, entry in list(self._entries.items()):
            if total - sizes[-1] <= _MAX_BYTES:
                return
            if not entry.lock.locked():
                del self._entries[run_id]
                del sizes[bisect.bisect_left(sizes, entry.size)]
                total -= entry.size

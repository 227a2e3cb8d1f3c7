"""What a reader holds of one run between requests: its outline, and the events read of late.

It is never stale. Each request first reads the commits that the journal has gained, and starts
again if the journal has lost any, or is a new run's.
"""

import asyncio
import bisect
from collections.abc import Collection
from contextlib import aclosing
from itertools import pairwise
from typing import Final

from pydantic_core import to_json

from refloat.bus import large_values, snapshots
from refloat.bus.connection import Bus
from refloat.bus.cursor import Bookmark, Cursor, JournalChanged
from refloat.common import limits
from refloat.protocol.events import Event
from refloat.protocol.node_ids import ancestors
from refloat.runs.details import RunDetails
from refloat.runs.outline import Outline, Place

_EVENT_BYTES: Final = 8 * limits.MIB
"""How much is kept of one run's events, as JSON. Any others are read again when they are needed."""
_OUTLINE_BYTES_PER_EVENT: Final = 64
_EMPTY_BYTES: Final = 16 * limits.KIB
_MAX_BOOKMARKS: Final = 2000
_SEGMENTS_BEHIND: Final = 10
"""So far behind the journal, loading the snapshot again is quicker than catching up."""


class OpenRun:
    def __init__(self, bus: Bus, run_id: str) -> None:
        self._bus, self._run_id = bus, run_id
        self.lock = asyncio.Lock()
        """It is held for a whole request, whose answer then shows one moment of the run."""
        self.start_again()

    def start_again(self, snapshot: snapshots.Snapshot | None = None) -> None:
        snapshot = snapshot or snapshots.Snapshot(Outline(self._run_id))
        self.outline, self._bookmarks = snapshot.outline, snapshot.bookmarks
        self._cursor = Cursor(self._bus, self._run_id, self._bookmarks[-1])
        self._events: dict[int, Event] = {}
        self._event_bytes = 0

    @property
    def size(self) -> int:
        """A number of bytes that its memory is roughly in step with."""
        outline = self.outline.summary.seq * _OUTLINE_BYTES_PER_EVENT
        return _EMPTY_BYTES + outline + self._event_bytes

    async def catch_up(self) -> None:
        """Raises JournalChanged, or Refused if there is no such run."""
        end, seq = await self._cursor.end(), self._cursor.bookmark.seq
        if end == self._cursor.bookmark:
            return
        if end.seq - seq >= snapshots.INTERVAL * (_SEGMENTS_BEHIND if seq else 1):
            snapshot = await snapshots.Snapshots(self._bus, self._run_id, end.run_uid).load()
            if snapshot.outline.summary.seq > seq:
                self.start_again(snapshot)
        async with aclosing(self._cursor.read()) as commits:
            async for commit in commits:
                self._bookmarks.append(bookmark := self._cursor.bookmark)
                for event in commit:
                    self.outline.apply(event, bookmark.position)
                    self._keep(event)
                if len(self._bookmarks) > _MAX_BOOKMARKS:
                    del self._bookmarks[1:-1:2]

    def bookmark(self, after: int) -> Bookmark:
        """The latest place from which a follower sees every event after the `seq` `after`."""
        index = bisect.bisect_right(self._bookmarks, after, key=lambda each: each.seq)
        return self._bookmarks[index - 1]

    async def details(self, node_ids: Collection[str], *, with_plan: bool = False) -> RunDetails:
        """Replay the events of just these nodes, and those of the run itself."""
        outline = self.outline
        # These two can be large. Once a run has started, its submission says nothing new.
        skipped = {"RunSubmitted"} if "RunStarted" in dict(outline.run_events) else set()
        skipped |= set() if with_plan else {"RunCompiled"}
        places = [place for kind, place in outline.run_events if kind not in skipped]
        only = set(node_ids)
        if with_plan:  # A group around a node may have been given its graph at run time.
            paths = ([each, *ancestors(each)] for each in node_ids)
            only |= {
                up for path in paths for below, up in pairwise(path) if not below.endswith("]")
            }
        only = outline.with_their_searches(only)
        places += [place for node_id in only for place in outline.places(node_id)]
        details = RunDetails(self._run_id, only)
        for count, event in enumerate(await self.events(sorted(places)), 1):
            details.apply(event)
            if count % 500 == 0:
                await asyncio.sleep(0)
        return details

    async def events(self, places: list[Place]) -> list[Event]:
        found = {seq: self._events[seq] for seq, _ in places if seq in self._events}
        if missing := [place for place in places if place.seq not in found]:
            async for event in self._cursor.events_at(missing):
                found[event.seq] = event
                self._keep(event)
            if not await self._cursor.holds(self._cursor.bookmark):
                raise JournalChanged
        return [found[place.seq] for place in places]

    def _keep(self, event: Event) -> None:
        if not large_values.is_quick(event):
            return  # Even to measure it would take long.
        size = len(to_json(event))
        if self._event_bytes + size > _EVENT_BYTES:
            self._events, self._event_bytes = {}, 0
        self._events[event.seq] = event
        self._event_bytes += size

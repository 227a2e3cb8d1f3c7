"""Stores the outline of a large run, so that a reader has only the journal's tail to replay.

A snapshot is a chain of *segments*. Each has what about `INTERVAL` events changed in the outline,
so it is written once and never again. The commits alone decide where a segment ends, and two
schedulers therefore write the same ones.

Snapshots are disposable. A reader uses the chain up to the first segment that is missing, damaged,
of another version or not borne out by the journal, and the next writer goes on from there.
"""

import asyncio
import zlib
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Final

from pydantic_core import from_json, to_json

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.cursor import Bookmark, Cursor
from refloat.bus.peeking import subjects_of
from refloat.bus.scan import scan
from refloat.common import limits
from refloat.common.model import Json, Model
from refloat.protocol.events import FORMAT_VERSION
from refloat.runs.models import RunSummary
from refloat.runs.outline import Outline, Place

INTERVAL: Final = 1000
"""A run with fewer events than this has no snapshot."""
_VERSION: Final = f"{FORMAT_VERSION}.1"
"""Raise the second number whenever a segment or a row changes its meaning."""
_PART_BYTES: Final = 256 * limits.KIB
_SCAN_BATCH: Final = 128


class _Segment(Model):
    version: str
    start: Bookmark
    end: Bookmark
    summary: RunSummary
    run_events: list[tuple[str, Place]]
    changes: Json
    """The checksum vouches for these. To validate them would double the time of a load."""


@dataclass
class Snapshot:
    outline: Outline
    bookmarks: list[Bookmark] = field(default_factory=lambda: [Bookmark()])
    """The journal's start, and the end of each segment."""


class Snapshots:
    """The stored segments of one run."""

    def __init__(self, bus: Bus, run_id: str, run_uid: str) -> None:
        self._bus, self._run_id = bus, run_id
        self._bucket, self._key = bus.topology.snapshots_bucket, run_uid
        self._subjects = f"$KV.{self._bucket}.{self._key}.>"
        self._stream = f"KV_{self._bucket}"
        self._state_subjects = f"$KV.{self._bucket}.{self._key}-state.*"
        """Where the scheduler saves its own state, which no reader needs."""

    async def load(self) -> Snapshot:
        """As much of the snapshot as can be used, which may be nothing."""
        parts = await self._read(self._subjects, _SCAN_BATCH)
        segments = await asyncio.to_thread(_chain, parts)
        cursor = Cursor(self._bus, self._run_id)
        # The journal has all that comes before a commit that it has, so a bisection finds how much.
        held, lost, tried = 0, len(segments) + 1, len(segments)
        while tried > held:
            if await cursor.holds(segments[tried - 1].end):
                held = tried
            else:
                lost = tried
            tried = (held + lost) // 2
        return await asyncio.to_thread(_restore, self._run_id, segments[:held])

    async def extend(self, snapshot: Snapshot, end: Bookmark) -> None:
        """Store the outline's changes, which reach up to `end`, as the next segment."""
        outline, number = snapshot.outline, len(snapshot.bookmarks) - 1
        segment = _Segment.model_construct(
            version=_VERSION,
            start=snapshot.bookmarks[-1],
            end=end,
            summary=outline.summary,
            run_events=outline.run_events,
            changes=outline.changes or [],
        )
        data = await asyncio.to_thread(lambda: zlib.compress(to_json(segment)))
        for part, start in enumerate(range(0, len(data), _PART_BYTES)):
            key = f"{self._key}.{number}.{part}"
            await self._bus.put(self._bucket, key, data[start : start + _PART_BYTES])
        snapshot.bookmarks.append(end)
        outline.changes = []

    async def exists(self) -> bool:
        return bool(await subjects_of(self._bus, self._stream, self._subjects))

    async def get_state(self) -> list[bytes]:
        """The parts that could be read, in order."""
        parts = await self._read(self._state_subjects, 16)
        return [parts[number] for number in sorted(parts, key=int)]

    async def put_state(self, part: int, data: bytes) -> None:
        await self._bus.put(self._bucket, f"{self._key}-state.{part}", data)

    async def purge(self) -> None:
        for subjects in (self._subjects, self._state_subjects):
            await self._bus.js.purge_stream(self._stream, subject=subjects)

    async def _read(self, subjects: str, batch: int) -> dict[str, bytes]:
        """Each value, by what stands in its subject for the wildcard that ends `subjects`."""
        parts: dict[str, bytes] = {}
        with suppress(*BUS_ERRORS):
            async with aclosing(scan(self._bus, self._stream, 1, batch, subjects)) as messages:
                async for message in messages:
                    parts[message.subject.removeprefix(subjects[:-1])] = message.data
        return parts


def _chain(parts: dict[str, bytes]) -> list[_Segment]:
    """The segments from the first on, for as long as each is whole and follows the one before."""
    segments: list[_Segment] = []
    with suppress(KeyError, zlib.error, ValueError):
        while True:
            inflater, pieces = zlib.decompressobj(), list[bytes]()
            while not inflater.eof:  # It checks the checksum at the end.
                pieces.append(inflater.decompress(parts[f"{len(segments)}.{len(pieces)}"]))
            segment = _Segment.model_validate(from_json(b"".join(pieces), cache_strings=False))
            start = segments[-1].end if segments else Bookmark()
            if (segment.version, segment.start) != (_VERSION, start):
                break
            segments.append(segment)
    return segments


def _restore(run_id: str, segments: list[_Segment]) -> Snapshot:
    snapshot = Snapshot(outline := Outline(run_id))
    for segment in segments:
        outline.restore(segment.changes)
        outline.summary, outline.run_events = segment.summary, segment.run_events
        snapshot.bookmarks.append(segment.end)
    return snapshot

"""Keeps the log of work that outlives its executor, so that another executor can go on with it.

Kubernetes serves only the newest part of a container's log. So the store regularly gets a snapshot
of the text so far, of how far each container has been read, and of the metrics in that text. An
executor that adopts the attempt starts from there. A snapshot holds no text that is not masked.

The log only grows, so each full part of it is stored once. A small file names the parts and holds
everything else. It is replaced atomically, so a snapshot is consistent even if two executors write.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Final

import structlog
from pydantic import ConfigDict, Field

from refloat.common import aio, limits
from refloat.common.model import Model, utc_now
from refloat_executor.metrics.meter import Meter, Readings
from refloat_executor.storage.capped_log import SOURCE_GAP_NOTE, CappedLog
from refloat_executor.storage.disk import read_piece
from refloat_executor.storage.store import Store

_PART: Final = 256 * limits.KIB
_FIRST_DELAY: Final = 3
"""Seconds before the first snapshot, which spares a short task from making any."""
_INTERVAL: Final = 10

log = structlog.get_logger()


class _WithBytes(Model):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Position(_WithBytes):
    """How far one container's log has been copied."""

    stamp: bytes = b""
    """The timestamp of the last line."""
    written: int = 0
    """How many bytes have been copied of the lines with that timestamp."""
    is_at_end: bool = False
    has_gap: bool = False
    """Whether a gap has been marked at this position."""
    has_metrics: bool = False
    label: bytes = b""
    unfinished: bytes = b""
    """The masked start of a line that waits for its end, so that it can be labelled."""


class _Snapshot(_WithBytes):
    parts: list[str] = Field(default_factory=list)
    rest: bytes = b""
    """The text of the log's file that follows the parts."""
    end: bytes = b""
    """The latest output, if the log is too long for its file to have it."""
    positions: dict[str, Position] = Field(default_factory=dict)
    readings: Readings | None = None


class ResumableLog:
    """One attempt's log, whose snapshots are kept below `key`. It does nothing until it is used."""

    def __init__(self, path: Path, store: Store, key: str, meter: Meter | None) -> None:
        self._path, self._store, self._key = path, store, key
        # A metrics file stays in its pod, so an adopting executor reads it from its start.
        self._meter = meter if meter and not meter.collector.path else None
        self.adopted_at: datetime | None = None
        self._file: CappedLog | None = None
        self._saved = _Snapshot()
        self._may_be_stored = False
        self._inherited: dict[str, Position] = {}
        """The positions from an earlier executor that no source has taken over yet."""
        self._sources: dict[str, Callable[[], Position | None]] = {}
        self._saving: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()

    async def restore(self) -> None:
        """Go on from the last snapshot. Without one, the sources find what is missing."""
        self.adopted_at, self._may_be_stored = utc_now(), True
        try:
            self._saved = await asyncio.to_thread(self._load)
        except Exception as error:  # Each fsspec driver raises its own error types.
            if not isinstance(error, FileNotFoundError):
                log.warning("cannot restore a log", key=self._key, error=repr(error))
            return
        self._inherited = dict(self._saved.positions)
        if self._meter and self._saved.readings:
            self._meter.readings = self._saved.readings.model_copy(deep=True)

    def add_source(self, name: str, position: Callable[[], Position | None]) -> Position:
        """Register a container, and return the position from which it is to be read.

        `position` returns None at a moment from which nobody else could go on.
        """
        self._file = self._file or CappedLog(self._path)
        self._sources[name] = position
        self._saving = self._saving or asyncio.create_task(self._save_at_intervals())
        return self._inherited.pop(name, None) or Position()

    def write(self, data: bytes) -> None:
        self._file = self._file or CappedLog(self._path)
        self._file.write(data)

    def mark_unread_sources(self) -> None:
        """At the attempt's end, mark the gaps of containers that went while nobody read them."""
        for position in self._inherited.values():
            if not (position.is_at_end or position.has_gap):
                self.write(b"\n" + position.label + SOURCE_GAP_NOTE)
                if self._meter and position.has_metrics:
                    self._meter.note_gap()
        self._inherited.clear()

    async def stop_saving(self) -> None:
        """Make no more snapshots. This waits for one in progress, whose thread cannot be ended."""
        self._stopping.set()
        if self._saving:
            await asyncio.shield(self._saving)

    async def save(self) -> None:
        """Store a snapshot if anything has changed. A failure is logged."""
        positions = {name: at for name, get in self._sources.items() if (at := get())}
        if self._file is None or len(positions) < len(self._sources):
            return
        if (positions := self._inherited | positions) == self._saved.positions:
            return
        # All of this is taken without an `await`, so that it is of one moment.
        snapshot = _Snapshot(
            end=self._file.latest_beyond_limit,
            positions=positions,
            readings=self._meter.readings.model_copy(deep=True) if self._meter else None,
        )
        self._may_be_stored = True
        try:
            await asyncio.to_thread(self._put, snapshot, self._file.size)
        except Exception as error:  # Each fsspec driver raises its own error types.
            log.warning("cannot save a log", key=self._key, error=repr(error))

    async def discard_snapshots(self) -> None:
        if self._may_be_stored:
            with suppress(Exception):  # If this fails, they go with the run.
                await asyncio.to_thread(self._store.remove, self._key)

    async def close(self) -> None:
        await self.stop_saving()
        if self._file:
            self._file.close()

    async def _save_at_intervals(self) -> None:
        await aio.wait_for_event(self._stopping, _FIRST_DELAY)
        while not self._stopping.is_set():
            await self.save()
            await aio.wait_for_event(self._stopping, _INTERVAL)

    def _put(self, snapshot: _Snapshot, size: int) -> None:
        parts = self._saved.parts
        while (offset := len(parts) * _PART) + _PART <= size:
            name = secrets.token_hex(8)
            self._store.write(f"{self._key}/{name}", read_piece(self._path, offset, _PART))
            parts.append(name)
        snapshot.parts, snapshot.rest = parts, read_piece(self._path, offset, size - offset)
        self._store.write(f"{self._key}/snapshot", snapshot.model_dump_json().encode())
        self._saved = snapshot

    def _load(self) -> _Snapshot:
        snapshot = _Snapshot.model_validate_json(self._store.read(f"{self._key}/snapshot"))
        parts = (self._store.read(f"{self._key}/{name}") for name in snapshot.parts)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)  # The last executor may still have it open.
        with self._path.open("wb") as file:
            file.writelines(parts)
            file.write(snapshot.rest)
        self._file = CappedLog(self._path, resume_after=snapshot.end)
        return snapshot

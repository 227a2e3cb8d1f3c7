"""Saves the state of a large run now and then, so that a takeover replays only what follows.

A saved state is disposable, and is no stored format: only the very code that wrote it will read it.
So it can be a pickle, which needs no code for each field. Pickling takes seconds, during which the
state must not change, so a forked child does it.
"""

import asyncio
import gc
import hashlib
import io
import os
import pickle
import secrets
import sys
import time
import warnings
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Final

import psutil
import structlog

import refloat
from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.cursor import Bookmark, Cursor
from refloat.bus.snapshots import Snapshots
from refloat.common import limits
from refloat.plan.codebase import FileIndex
from refloat_scheduler import core
from refloat_scheduler.core.state import AttemptState, History, NodeState, Result

INTERVAL = 30_000
"""The fewest events between two saves. Replaying that many takes about half a second."""
_IMPORTED_AT: Final = time.time()
_PART_BYTES: Final = 512 * limits.KIB
_OWN_MODULES: Final = (
    "refloat.plan.",
    "refloat.protocol.",
    "refloat.runs.",
    "refloat.bus.cursor",
    "refloat.common.problems",
    "refloat_scheduler.core.",
)
_OTHER_CLASSES: Final = {"OrderedDict", "ChainMap", "datetime", "timedelta", "timezone", "TzInfo"}
_MEMORY_LIMITS: Final = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

log = structlog.get_logger()


class SavedState:
    """That of one run. At most one save is under way in the whole process."""

    _saving: asyncio.Task[None] | None = None

    def __init__(self, bus: Bus, run_id: str) -> None:
        self._bus, self._run_id, self._seq = bus, run_id, 0

    def keep_up(self, run: core.RunState, at: Bookmark) -> None:
        """Call it when the commit that ends `at` is stored, and its work is published."""
        is_due = at.seq - self._seq >= max(INTERVAL, at.seq // 12)
        is_due &= run.summary.seq == at.seq and not run.summary.finished
        if is_due and not (SavedState._saving and not SavedState._saving.done()):
            self._seq = at.seq
            if sys.platform == "linux" and _has_room_for_a_copy():
                with suppress(OSError):
                    SavedState._saving = asyncio.create_task(self._store(at, *_fork(run, at)))

    async def load(self, run_uid: str, length: int) -> tuple[core.RunState, Bookmark] | None:
        """`length` is that of the journal."""
        if length < INTERVAL:
            return None
        parts = await Snapshots(self._bus, self._run_id, run_uid).get_state()
        try:
            run, at = await asyncio.to_thread(_unpickle, parts)
        except Exception as error:  # Whatever is wrong with it, the journal has all that is needed.
            log.info("no saved state is used", error=repr(error))
            return None
        if not await Cursor(self._bus, self._run_id).holds(at):
            return None
        self._seq, run.codebase = at.seq, FileIndex(run.plan.codebase)
        return run, at

    async def _store(self, at: Bookmark, child: int, pipe: int) -> None:
        stored = Snapshots(self._bus, self._run_id, at.run_uid)
        data = await asyncio.to_thread(_collect, child, pipe)
        with suppress(*BUS_ERRORS):
            for number, start in enumerate(range(0, len(data), _PART_BYTES)):
                await stored.put_state(number, data[start : start + _PART_BYTES])
            if await Cursor(self._bus, self._run_id).is_deleted(at.run_uid):
                await stored.purge()


def _has_room_for_a_copy() -> bool:
    """The child comes to hold its own copy of the state, and the pickler as much again."""
    room = psutil.virtual_memory().available
    own = psutil.Process().memory_info().rss
    for path in map(Path, _MEMORY_LIMITS):
        with suppress(OSError, ValueError):
            room = min(room, int(path.read_text()) - own)
    return bool(room > 2 * own)


def _fork(run: core.RunState, at: Bookmark) -> tuple[int, int]:
    """Returns the child's pid, and the pipe to which it writes."""
    version, (reading, writing) = _version(), os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()  # It takes no lock that another thread could have held.
    if child:
        os.close(writing)
        return child, reading
    try:
        gc.disable()
        os.dup2(writing, 1)
        os.closerange(2, os.sysconf("SC_OPEN_MAX"))  # It must keep no lock or connection alive.
        os.nice(10)
        run.hashers, run.orderings, run.codebase = {}, {}, None  # These are worked out again.
        _Pickler(stream := io.BytesIO(), 5).dump((run, at))
        data = memoryview(zlib.compress(version + stream.getvalue(), 1))
        while data:
            data = data[os.write(1, data) :]
        os._exit(0)
    finally:  # A long chain is too deep to pickle. Its journal is short.
        os._exit(1)


def _collect(child: int, pipe: int) -> bytes:
    with open(pipe, "rb") as stream:
        data = stream.read()
    return b"" if os.waitpid(child, 0)[1] else data


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A call with its fields loads in half the time and memory, where no cycle forbids it."""
        kind = type(value)
        is_leaf = kind is NodeState and not (value.inner or value.trial or value.dependants)
        if is_leaf or kind in (AttemptState, History, Result):
            return kind, tuple([getattr(value, name) for name in kind.__match_args__])
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """It makes only the classes that a state consists of, so the bus cannot make it run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module in sys.modules and (module.startswith(_OWN_MODULES) or name in _OTHER_CLASSES):
            found = getattr(sys.modules[module], name, None)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"a state has no {module}.{name}")


def _unpickle(parts: list[bytes]) -> Any:
    """Parts of an earlier, longer save may follow. zlib checks that the others belong together."""
    inflater = zlib.decompressobj()
    stream = io.BytesIO(inflater.decompress(b"".join(parts)))
    if not inflater.eof or stream.read(len(_version())) != _version():
        raise ValueError("it is incomplete, or from other code")
    return _Unpickler(stream).load()


@cache
def _version() -> bytes:
    folders = (Path(refloat.__file__).parent, Path(core.__file__).parent)
    paths = [path for each in folders for path in sorted(each.rglob("*.py"))]
    if any(path.stat().st_ctime > _IMPORTED_AT for path in paths):
        return secrets.token_bytes(32)  # After an upgrade, the files are not the code that runs.
    sources = map(Path.read_bytes, paths)
    return hashlib.sha256(b"".join([sys.version.encode(), *sources])).digest()

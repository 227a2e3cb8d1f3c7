"""Keeps one attempt's process from writing to a full disk.

A process has no disk limit, and in embedded mode it shares the home's disk with the bus. Whatever
room is freed there, a task that keeps writing would take at once. So on a full disk every task is
paused, which loses none of its work. Only the attempt that has filled the disk is killed, because
removing its files lets the others go on.
"""

import asyncio
import os
import signal
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

from refloat.common import aio, limits
from refloat.protocol.events import Facts
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.process.groups import Group
from refloat_executor.failures import facts
from refloat_executor.storage import disk, health

_INTERVAL: Final = 0.2
_LEAST_BLAMED: Final = 16 * limits.MIB
"""Removing a smaller folder would not make enough room to be worth an attempt."""
_LEAST_BLAMED_FILES: Final = 1000


class DiskGuard:
    def __init__(self, attempt: AttemptContext, running: set[Path]) -> None:
        """`running` has the folders of this executor's attempts, and is shared by their guards."""
        self._attempt, self._running = attempt, running
        self._home = attempt.executor.settings.home
        self._room_at_start = health.Room(0, 0)
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: list[asyncio.Task[None]] = []
        """The task that watches, and the one that reports the latest pause or its end."""
        self.filled = ""
        """How much the attempt's folder holds, once that is known to have filled the disk."""

    def open(self) -> None:
        """Call this before anything is put in the attempt's folder."""
        self._room_at_start = health.room(self._home)
        self._running.add(self._attempt.folder)

    def watch(self, group: Group) -> None:
        """A timer comes first, which costs a short attempt much less than a task would."""
        self._timer = asyncio.get_running_loop().call_later(
            _INTERVAL, lambda: self._tasks.append(asyncio.create_task(self._watch(group)))
        )

    async def stop_watching(self) -> None:
        """A process that is paused stays so, until `Group.stop` lets it handle its SIGTERM."""
        if self._timer:
            self._timer.cancel()
        while not all(task.done() for task in self._tasks):
            await aio.cancel_and_wait(*self._tasks)

    async def close(self) -> None:
        await self.stop_watching()
        self._running.discard(self._attempt.folder)

    async def explain(self, failure: Facts) -> Facts:
        """The facts of a failed exit, with the disk as their reason if that is full."""
        if not self.filled and self._is_full():
            await self._find_if_filled()
            if not self.filled and not failure.declared and failure.retry_after is None:
                message = f"{failure.message}, while the disk of {self._home} was full"
                return facts("run", "DiskFull", message, exit_code=failure.exit_code)
        if not self.filled:
            return failure
        message = f"it filled the disk of {self._home} with {self.filled}, which were removed"
        return facts("run", "FilledDisk", message)

    async def make_room(self) -> None:
        """Remove all but the log now. The failure's report may need the room."""
        await asyncio.to_thread(_remove_folders_in, self._attempt.folder)
        self._running.discard(self._attempt.folder)

    def _is_full(self) -> bool:
        return health.is_full(self._home, self._attempt.executor.settings)

    async def _watch(self, group: Group) -> None:
        # While it is paused, these are the attempts with which this one was last compared.
        compared: set[Path] = set()
        while True:
            if not self._is_full():
                if compared:
                    compared = set()
                    group.signal(signal.SIGCONT)
                    await self._report(self._attempt.report_unblocked)
            elif compared != self._running:
                group.signal(signal.SIGSTOP)
                was_paused, compared = bool(compared), set(self._running)
                await self._find_if_filled()
                if self.filled:
                    group.signal(signal.SIGKILL)
                    return
                if not was_paused:
                    message = f"paused, because {health.full_message(self._home)}"
                    paused = facts("run", "AwaitingRoom", message)
                    await self._report(partial(self._attempt.report_waiting, paused))
            await asyncio.sleep(_INTERVAL)

    async def _report(self, report: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Report without waiting for the bus, which may itself be waiting for room."""
        await aio.cancel_and_wait(*self._tasks[1:])
        self._tasks[1:] = [asyncio.create_task(report())]

    async def _find_if_filled(self) -> None:
        """Blame this attempt if it is the largest, and attempts took most of the room that it had.

        If something else took the room, the attempt's files are not the trouble, however large.
        """
        before, now = self._room_at_start, health.room(self._home)
        sizes, counts = await asyncio.to_thread(_usage, list(self._running))

        def blamed(used: dict[Path, int], least: int, lost: float) -> int:
            own = used.get(self._attempt.folder, 0)
            is_largest = own >= max([least, *used.values()])
            return own if is_largest and 2 * sum(used.values()) >= lost else 0

        if now.is_out_of_files:
            if count := blamed(counts, _LEAST_BLAMED_FILES, before.files - now.files):
                self.filled = f"{count:,} files"
        elif size := blamed(sizes, _LEAST_BLAMED, before.bytes - now.bytes):
            self.filled = f"{size // limits.MIB} MiB of files"


def _usage(folders: Collection[Path]) -> tuple[dict[Path, int], dict[Path, int]]:
    """The space that each folder's files take on the disk, and how many entries it has.

    Inputs are left out. They may be reflinks, which count in full here and yet take no space.
    """
    sizes, counts = dict.fromkeys(folders, 0), dict.fromkeys(folders, 0)
    for folder in folders:
        with suppress(RecursionError):
            for parent, children, names in os.walk(folder):
                if parent == str(folder) and "inputs" in children:
                    children.remove("inputs")
                counts[folder] += len(children) + len(names)
                for name in names:
                    with suppress(OSError):
                        sizes[folder] += Path(parent, name).lstat().st_blocks * 512
    return sizes, counts


def _remove_folders_in(folder: Path) -> None:
    for entry in folder.iterdir():
        if entry.is_dir():
            disk.discard(entry)

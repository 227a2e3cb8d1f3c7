"""Locks that hold for every executor with the same home, and end with the one that holds them."""

import asyncio
import fcntl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

_queues: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
"""The waiters in one executor line up here, so that only the first of them polls the file."""


@asynccontextmanager
async def locked(
    path: Path, on_wait: Callable[[], Awaitable[None]] | None = None
) -> AsyncIterator[None]:
    """`on_wait` is called, perhaps many times, if another holds the lock."""
    queue = _queues.setdefault(path, asyncio.Lock())
    if on_wait and queue.locked():
        await on_wait()
    async with queue:
        with path.open("w") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if on_wait:
                        await on_wait()
                    await asyncio.sleep(0.05)
            yield

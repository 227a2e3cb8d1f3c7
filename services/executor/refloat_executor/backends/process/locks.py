"""File locks that exclude all the executors that share a home folder.

They use `flock`, so the kernel releases a lock when its holder dies.
"""

import asyncio
import fcntl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

_queues: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
"""The waiters in one executor queue here, so that only the first of them polls the file."""


@asynccontextmanager
async def locked(
    path: Path, on_wait: Callable[[], Awaitable[None]] | None = None
) -> AsyncIterator[None]:
    """Hold the lock `path`. While another holds it, `on_wait` is called, perhaps many times."""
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

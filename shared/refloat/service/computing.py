"""Runs long computations, such as a compile, without holding up the rest of the process."""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

T = TypeVar("T")

_SWITCH_INTERVAL: Final = 0.0002
"""For how many seconds a computing thread may keep Python's lock while another thread wants it.

The event loop gives up the lock at every system call. With Python's default of 5 ms it would wait
that long each time to get it back, which adds seconds to the smallest run.
"""
_USUAL_SWITCH_INTERVAL: Final = sys.getswitchinterval()

_threads: Final = ThreadPoolExecutor(64, thread_name_prefix="compute")
"""These are not the event loop's own threads, which reading a blob needs. There are more of them
than the services of one process take requests at a time, so no computation waits for another.
"""
_under_way: Final[set[object]] = set()


async def compute(work: Callable[[], T], threads: ThreadPoolExecutor = _threads) -> T:
    """Return the result of `work`, which runs in a thread."""
    _under_way.add(token := object())
    sys.setswitchinterval(_SWITCH_INTERVAL)
    try:
        return await asyncio.wrap_future(threads.submit(contextvars.copy_context().run, work))
    finally:
        _under_way.remove(token)
        if not _under_way:
            sys.setswitchinterval(_USUAL_SWITCH_INTERVAL)

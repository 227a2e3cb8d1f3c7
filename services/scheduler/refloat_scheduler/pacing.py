"""Keeps one run's work from holding up the event loop, which all runs share.

Many cheap steps stay on the loop, and a `Pacer` lets other tasks run in between. A single costly
step goes to a thread. That helps because the work is Python code, which gives up the interpreter's
lock at short intervals.
"""

import asyncio
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

T = TypeVar("T")

_SLICE: Final = 0.005
_SWITCH_INTERVAL: Final = 0.0002
"""The event loop waits this long for the interpreter's lock after each system call. Python's
default of 5 ms would add seconds to a small run."""
_evaluator: Final = ThreadPoolExecutor(1, "evaluate")
"""One thread, because more would only compete for that lock. Runs take turns, a step at a time."""


class Pacer:
    def __init__(self) -> None:
        self._due = time.monotonic() + _SLICE

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    async def pause(self) -> None:
        """Let the loop's other tasks run."""
        await asyncio.sleep(0)
        self._due = time.monotonic() + _SLICE


async def evaluate_in_thread(work: Callable[[], T]) -> T:
    """For work that a budget limits to a second or two."""
    sys.setswitchinterval(_SWITCH_INTERVAL)
    return await asyncio.get_running_loop().run_in_executor(_evaluator, work)


async def run_in_thread(work: Callable[[], T]) -> T:
    """For work that grows with the run, and so must not be in the way of evaluations."""
    sys.setswitchinterval(_SWITCH_INTERVAL)
    return await asyncio.to_thread(work)

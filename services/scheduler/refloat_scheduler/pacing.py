"""Keeps one run's work from holding up the event loop, which all runs share.

Many cheap steps stay on the loop, and a `Pacer` lets other tasks run in between. A single costly
step goes to a thread. That helps because the work is Python code, which gives up the interpreter's
lock at short intervals.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

from refloat.service.computing import compute

T = TypeVar("T")

_SLICE: Final = 0.005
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
    return await compute(work, _evaluator)

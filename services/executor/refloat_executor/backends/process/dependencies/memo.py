"""Shares the result of a costly call among the attempts that need it at about the same time."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Final, Generic, TypeVar

T = TypeVar("T")

_MIN_SECONDS: Final = 1
_COST_FACTOR: Final = 20


class ExpiringMemo(Generic[T]):
    """Memoises results for a short time. A failure is not kept.

    A result is kept for 20 times as long as it took to compute, and for at least a second. So
    computing it again takes only a small share of the time.
    """

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result for `key`. If there is none, the blocking `compute` is run in a thread."""
        if (task := self._tasks.get(key)) is None:
            task = self._tasks[key] = asyncio.create_task(asyncio.to_thread(compute))
            began = time.monotonic()
            task.add_done_callback(lambda _: self._expire(key, time.monotonic() - began))
        return task.result() if task.done() else await asyncio.shield(task)

    def _expire(self, key: Hashable, cost: float) -> None:
        task = self._tasks[key]
        failed = task.cancelled() or task.exception() is not None
        delay = 0 if failed else max(_MIN_SECONDS, _COST_FACTOR * cost)
        task.get_loop().call_later(delay, self._tasks.pop, key)

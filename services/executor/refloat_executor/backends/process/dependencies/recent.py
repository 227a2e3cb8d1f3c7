"""Shares one answer among the attempts that ask the same costly question at about the same time."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Final, Generic, TypeVar

T = TypeVar("T")

_AT_LEAST: Final = 1
_TIMES_ITS_COST: Final = 20


class Recent(Generic[T]):
    """An answer is kept for a second, or for so long that asking takes little of the time."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, question: Hashable, answer: Callable[[], T]) -> T:
        """`answer` blocks, so it is called in a thread."""
        if (task := self._answers.get(question)) is None:
            task = self._answers[question] = asyncio.create_task(asyncio.to_thread(answer))
            began = time.monotonic()
            task.add_done_callback(lambda _: self._expire(question, time.monotonic() - began))
        return task.result() if task.done() else await asyncio.shield(task)

    def _expire(self, question: Hashable, cost: float) -> None:
        task = self._answers[question]
        failed = task.cancelled() or task.exception() is not None
        delay = 0 if failed else max(_AT_LEAST, _TIMES_ITS_COST * cost)
        task.get_loop().call_later(delay, self._answers.pop, question)

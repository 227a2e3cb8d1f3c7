"""Repeats a call that failed for a temporary reason, with exponential backoff.

This is the one retry loop for Refloat's own calls to NATS and Kubernetes. Whether a user's task
gets another attempt is a different question, which the retry service answers.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import structlog

T = TypeVar("T")

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Retrier:
    """Says which errors are worth another try, how often, and how long to pause in between."""

    is_temporary: Callable[[Exception], bool]
    tries: int | None
    """The most tries to make. None is for work that must not be dropped: the tries then go on until
    the caller is cancelled.
    """
    first_delay: float
    max_delay: float
    """The pause doubles after each try, up to this many seconds."""
    retry_after: Callable[[Exception], float] = lambda _: 0
    """Returns the shortest pause that an error asks for, as HTTP's Retry-After header does."""

    async def retry_until_answered(self, call: Callable[[], Awaitable[T]]) -> T:
        """Return the call's result, or raise the first lasting error or the last temporary one.

        The call must be idempotent, because a try that timed out may have taken effect.
        """
        tried = 0
        delay = self.first_delay
        while True:
            try:
                return await call()
            except Exception as error:
                tried += 1
                if tried == self.tries or not self.is_temporary(error):
                    raise
                log.debug("trying a call again", error=repr(error))
                await asyncio.sleep(max(delay, self.retry_after(error)))
                delay = min(delay * 2, self.max_delay)

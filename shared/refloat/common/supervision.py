"""Keeps background tasks running, and says which of them keep failing.

Every asyncio task that is meant to outlive its caller's request is started with `supervise`. One
that raises is logged and started again after a pause. The record is kept for the whole process, as
/healthz is, so code in any layer can use this without being handed a service.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final

import structlog

_FIRST_DELAY: Final = 0.1
_MAX_DELAY: Final = 10
_FAILURES_TOLERATED: Final = 4
_RECOVERED_AFTER: Final = 60
"""A background task that has run for this many seconds has its earlier failures forgotten."""

log = structlog.get_logger()


@dataclass(eq=False)
class _Record:
    name: str
    failures: int = 0
    error: str = ""
    running_since: float | None = None

    @property
    def has_recovered(self) -> bool:
        since = self.running_since
        return since is not None and time.monotonic() - since >= _RECOVERED_AFTER


_records: Final[set[_Record]] = set()


def supervise(
    name: str, work: Callable[[], Awaitable[None]], *, restart: bool = True
) -> asyncio.Task[None]:
    """Run `work` in the background until it returns, or until the caller cancels the result.

    `name` is for operators, such as "the sweeper". Without `restart`, which is for work that cannot
    be done twice, the first failure counts as lasting.
    """
    return asyncio.create_task(_keep_running(_Record(name), work, restart), name=name)


def failing() -> list[str]:
    """A line for each background task of this process that keeps failing, with its last error."""
    return sorted(
        f"{each.name} keeps failing: {each.error}"
        for each in _records
        if each.failures > _FAILURES_TOLERATED and not each.has_recovered
    )


async def _keep_running(
    record: _Record, work: Callable[[], Awaitable[None]], restart: bool
) -> None:
    # Its log lines are not about the run that happened to start it.
    structlog.contextvars.clear_contextvars()
    task = asyncio.current_task()
    assert task is not None
    _records.add(record)
    try:
        while True:
            record.running_since = time.monotonic()
            try:
                return await work()
            # Awaiting something that was cancelled raises CancelledError too, and is a failure.
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():
                    raise
                record.failures = 1 if record.has_recovered else record.failures + 1
                record.error, record.running_since = repr(error)[:300], None
                log.error("a background task failed", task=record.name, exc_info=error)
            if not restart:
                record.failures += _FAILURES_TOLERATED
                await asyncio.Event().wait()  # The record must stay until the owner stops.
            await asyncio.sleep(min(_FIRST_DELAY * 2 ** min(record.failures - 1, 16), _MAX_DELAY))
    finally:
        _records.remove(record)

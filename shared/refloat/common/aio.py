"""Helpers for two things that are easy to get wrong with asyncio: cancelling, and timed waits."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any


async def cancel_and_wait(*tasks: "asyncio.Task[Any]") -> None:
    """Cancel the tasks and wait until they have ended. Their exceptions are discarded.

    On Python 3.11, `asyncio.wait_for` swallows a cancellation that arrives together with its
    result, and nats-py uses it for every request. So a task that is still running is cancelled
    again.
    """
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=0.25)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Retrieved, so that asyncio does not log it as unhandled.


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until `event` is set, for at most `seconds`. A timeout is not an error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def run_until(event: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    """Run `work` to its end, or cancel it when `event` is set. Its own exception is raised."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(event.wait())
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        await cancel_and_wait(working, waiting)

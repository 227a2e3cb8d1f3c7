"""Two things that are easy to get wrong with asyncio."""

import asyncio
from contextlib import suppress
from typing import Any


async def cancel_and_wait(*tasks: "asyncio.Task[Any]") -> None:
    """Cancel tasks and wait for them.

    On Python 3.11 `asyncio.wait_for`, which nats-py uses for every request, loses a cancellation
    that comes together with its result. So it is repeated until it takes.
    """
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=0.25)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Retrieved, so that asyncio does not log it as unhandled.


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until `event` is set, or for `seconds`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()

"""Waits for a condition by polling.

TIMEOUT only keeps a broken test from hanging. It is not a measure of speed.
"""

import asyncio
import inspect
import os
import time

TIMEOUT = float(os.environ.get("REFLOAT_TEST_TIMEOUT", 150))


def wait_until(check):
    """Calls `check` until its result is true, and returns that result."""
    deadline = time.monotonic() + TIMEOUT
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


async def eventually(check):
    """Like `wait_until`, but does not block the event loop. `check` may be a coroutine function."""
    async with asyncio.timeout(TIMEOUT):
        while True:
            result = check()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.05)

"""Waits for a condition by polling.

TIMEOUT only keeps a broken test from hanging. It is not a measure of speed.
"""

import asyncio
import inspect
import os
import time

TIMEOUT = float(os.environ.get("REFLOAT_TEST_TIMEOUT", 150))


def _pause(checked):
    """A check that starts a program, such as kubectl, would take the cores from what it awaits.

    So the pause after a check grows with the time that the check took.
    """
    return min(max(0.03, 4 * (time.monotonic() - checked)), 1.5)


def wait_until(check):
    """Calls `check` until its result is true, and returns that result."""
    began = checked = time.monotonic()
    while not (result := check()):
        assert time.monotonic() < began + TIMEOUT, "the condition never held"
        time.sleep(_pause(checked))
        checked = time.monotonic()
    return result


async def eventually(check):
    """Like `wait_until`, but does not block the event loop. `check` may be a coroutine function."""
    async with asyncio.timeout(TIMEOUT):
        while True:
            checked, result = time.monotonic(), check()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(_pause(checked))

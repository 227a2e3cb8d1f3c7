"""Waiting for a condition. The limits only keep a broken test from hanging; none measures speed."""

import asyncio
import inspect
import os
import time

TIMEOUT = float(os.environ.get("REFLOAT_TEST_TIMEOUT", 150))


def wait_until(check):
    deadline = time.monotonic() + TIMEOUT
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


async def eventually(check):
    async with asyncio.timeout(TIMEOUT):
        while True:
            result = check()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.05)

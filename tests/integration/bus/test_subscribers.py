"""The patch of FastStream's private pull loop, in service/subscribers.py.

Run these before changing FastStream's pinned version.
"""

import asyncio

import pytest
from nats.errors import ConnectionClosedError
from nats.js import JetStreamContext

from refloat.service import subscribers
from tests.support.waiting import eventually

SPINNING = 100


@pytest.fixture
def failed_fetches(monkeypatch):
    """Records each fetch on a closed connection. It slows a spinning loop, which would hang a test."""
    fetch, failed = JetStreamContext.PullSubscription.fetch, []

    async def recording_fetch(self, *args, **options):
        try:
            return await fetch(self, *args, **options)
        except ConnectionClosedError:
            failed.append(asyncio.current_task())
            if len(failed) >= SPINNING:
                await asyncio.sleep(0.05)
            raise

    monkeypatch.setattr(JetStreamContext.PullSubscription, "fetch", recording_fetch)
    return failed


async def test_a_pull_loop_ends_when_its_connection_closes(start, failed_fetches):
    tuner = await start("tuner")
    await tuner.bus.nc.close()
    await eventually(lambda: failed_fetches)
    await eventually(lambda: failed_fetches[0].done() or len(failed_fetches) >= SPINNING)
    assert len(failed_fetches) == 1


async def test_without_the_patch_the_loop_spins(start, failed_fetches, monkeypatch):
    monkeypatch.setattr(subscribers, "halt_when_closed", lambda broker: None)
    tuner = await start("tuner")
    await tuner.bus.nc.close()
    # A loop that never yields has reached the limit by the time that this task runs again.
    await eventually(lambda: failed_fetches)
    assert len(failed_fetches) >= SPINNING, "FastStream is fixed: remove the patch and the pin"

"""The patch of FastStream's private pull loop, in service/subscribers.py.

Run these before changing FastStream's pinned version.
"""

import asyncio
from contextlib import AsyncExitStack

import pytest
from nats.errors import ConnectionClosedError
from nats.js import JetStreamContext

from refloat.config.settings import load_settings
from refloat.protocol.internal import Timer
from refloat.service import subscribers
from refloat.service.base import Service
from tests.support.waiting import eventually

SPINNING = 100


class Example(Service):
    name = "example"

    async def on_timer(self, timer: Timer) -> None:
        pass


@pytest.fixture
async def start_and_disconnect(nats):
    """Starts a service with one of FastStream's pull loops, and closes its connection."""
    async with AsyncExitStack() as stack:

        async def start_and_disconnect():
            service = Example(load_settings(nats_url=nats.url))
            service.consume(service.topology.timers, service.on_timer)
            await stack.enter_async_context(service)
            await service.bus.nc.close()

        yield start_and_disconnect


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


async def test_a_pull_loop_ends_when_its_connection_closes(start_and_disconnect, failed_fetches):
    await start_and_disconnect()
    await eventually(lambda: failed_fetches)
    await eventually(lambda: failed_fetches[0].done() or len(failed_fetches) >= SPINNING)
    assert len(failed_fetches) == 1


async def test_without_the_patch_the_loop_spins(start_and_disconnect, failed_fetches, monkeypatch):
    monkeypatch.setattr(subscribers, "halt_when_closed", lambda broker: None)
    await start_and_disconnect()
    # A loop that never yields has reached the limit by the time that this task runs again.
    await eventually(lambda: failed_fetches)
    assert len(failed_fetches) >= SPINNING, "FastStream is fixed: remove the patch and the pin"

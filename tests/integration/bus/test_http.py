"""The HTTP server that the services share. Run these before changing uvicorn's pinned version."""

import asyncio
import signal

import aiohttp
import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from refloat import Refused
from refloat.common import telemetry
from refloat.service.health import serving_health
from refloat.service.http import listen, serve_http
from tests.support.nats import free_port
from tests.support.waiting import TIMEOUT


async def get(port, path="/"):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as reply:
        return reply.status, await reply.text()


def signal_handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


async def test_it_serves_until_the_event_without_polling_or_taking_signals(monkeypatch):
    ticks, on_tick = [], uvicorn.Server.on_tick

    async def recording_tick(self, counter):
        ticks.append(counter)
        return await on_tick(self, counter)

    monkeypatch.setattr(uvicorn.Server, "on_tick", recording_tick)
    before, closing, listener = signal_handlers(), asyncio.Event(), listen("127.0.0.1", 0)
    app = PlainTextResponse("hello")
    serving = asyncio.create_task(serve_http(app, listener, until=closing, shutdown_timeout=1))
    try:
        assert await get(listener.getsockname()[1]) == (200, "hello")
        assert (signal_handlers(), ticks) == (before, [])
    finally:
        closing.set()
        await asyncio.wait_for(serving, TIMEOUT)
    assert listener.fileno() == -1


@pytest.fixture
def no_metrics(monkeypatch):
    """Keeps a test from turning on the metrics of this whole process."""
    monkeypatch.setattr(telemetry, "enable", lambda: None)


async def test_the_health_port_names_its_paths(no_metrics):
    port = free_port()
    async with serving_health([], "127.0.0.1", port):
        assert await get(port, "/healthz") == (200, "ok\n")
        assert await get(port, "/") == (404, "Try /healthz, /readyz or /metrics.\n")


async def test_a_health_port_that_is_taken_is_refused(no_metrics):
    with listen("127.0.0.1", 0) as taken, pytest.raises(Refused, match=r"HEALTH_PORT: .*in use"):
        async with serving_health([], "127.0.0.1", taken.getsockname()[1]):
            pass

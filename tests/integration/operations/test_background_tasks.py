"""What an operator sees when one of a service's background tasks fails."""

import aiohttp

from refloat.bus.consumer import Puller
from refloat.common import supervision, telemetry
from refloat.service import doctor
from refloat.service.health import serving_health
from tests.support.nats import free_port
from tests.support.waiting import eventually


async def test_a_consumer_that_keeps_failing_is_named_and_then_recovers(start, runner, monkeypatch):
    monkeypatch.setattr(telemetry, "enable", lambda: None)
    monkeypatch.setattr(supervision, "_FIRST_DELAY", 0.01)
    monkeypatch.setattr(supervision, "_MAX_DELAY", 0.1)
    request, broken, port = Puller._request, {"compiler"}, free_port()

    async def request_or_fail(self, *arguments):
        if self._queue.name in broken:
            raise KeyError("a bug")
        return await request(self, *arguments)

    async def healthz():
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/healthz") as reply:
            return reply.status, await reply.text()

    monkeypatch.setattr(Puller, "_request", request_or_fail)
    service = await start()
    line = "the consumer of the queue compiler keeps failing: KeyError('a bug')"
    async with serving_health([service], "127.0.0.1", port):
        await eventually(supervision.failing)
        assert await healthz() == (503, f"{line}\n")
        findings = await doctor.examine(service.bus, service.settings)
        assert [each.ok for each in findings if line in each.message] == [False]

        broken.clear()
        assert (await runner.run("tasks: {a: {command: ['true']}}")).state == "succeeded"
        monkeypatch.setattr(supervision, "_RECOVERED_AFTER", 0)
        assert await healthz() == (200, "ok\n")

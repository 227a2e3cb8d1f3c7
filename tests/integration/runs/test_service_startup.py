"""A service can answer as soon as it subscribes, and has subscribed when its start returns."""

from refloat.bus.discovery import any_replica
from refloat.client.bus_reader import BusReader
from refloat.client.bus_transport import BusTransport
from refloat.client.downloads import read_record
from refloat.config.settings import load_settings
from refloat_executor.service import Executor
from tests.support.proxies import TcpProxy


async def test_the_server_has_the_last_subscription_when_a_service_has_started(start, nats, client):
    role = "executor.process"
    last = f"SUB {client._bus.topology.discovery(role)} ".encode()
    async with TcpProxy("127.0.0.1", nats.port, late=last) as proxy:
        executor = await start(
            "executor", nats_url=nats.url.replace(str(nats.port), str(proxy.port))
        )
        replica = await any_replica(client._bus, role)
        await start.stop()
    assert proxy.has_paused
    assert replica
    assert replica.id == executor.id


async def test_an_executor_serves_a_log_that_is_asked_for_while_it_starts(start, refloat, nats):
    run = await refloat.wait(await refloat.submit("tasks: {a: {script: echo hello}}"))
    await start.stop()

    class Asked(Executor):
        async def started(self):
            transport = BusTransport(self.bus, self.settings, BusReader(self.bus))
            self.served = [chunk async for chunk in read_record(transport, run, "a", 1)]
            await super().started()

    async with Asked(load_settings(nats_url=nats.url, drain=0)) as executor:
        assert executor.served == [b"hello\n"]

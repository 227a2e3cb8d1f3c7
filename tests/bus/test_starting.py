"""A service that has started can be asked at once, on any connection."""

from refloat.bus.presence import any_replica
from tests.support.proxies import Wire


async def test_the_server_has_the_last_subscription_when_a_service_has_started(start, nats, client):
    role = "executor.process"
    last = f"SUB {client._bus.topology.roll_call(role)} ".encode()
    async with Wire("127.0.0.1", nats.port, late=last) as wire:
        executor = await start(
            "executor", nats_url=nats.url.replace(str(nats.port), str(wire.port))
        )
        replica = await any_replica(client._bus, role)
        await start.stop()
    assert wire.has_paused
    assert replica
    assert replica.id == executor.id

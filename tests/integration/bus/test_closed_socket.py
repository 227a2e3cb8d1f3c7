"""Services run on uvloop, whose sockets behave otherwise than asyncio's once they are closed."""

import asyncio

import uvloop

from refloat.bus.connect import connect
from refloat.config.settings import load_settings
from tests.support.waiting import eventually


def test_publishing_just_after_the_socket_has_closed_is_no_error(nats):
    async def publish():
        bus = await connect(load_settings(nats_url=nats.url))
        try:
            bus.nc._transport._io_writer.transport.abort()
            for _ in range(5):
                await bus.nc.publish("nobody", b"")
                await asyncio.sleep(0)
            await eventually(lambda: bus.reconnects)
        finally:
            await bus.nc.close()

    uvloop.run(publish())

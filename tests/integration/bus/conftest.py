import pytest

from refloat.bus.connect import connect
from refloat.bus.streams import provision
from refloat.config.settings import load_settings


@pytest.fixture
async def bus(nats):
    """A connection to a server that has Refloat's streams, and no services."""
    bus = await connect(load_settings(nats_url=nats.url))
    await provision(bus)
    yield bus
    await bus.nc.close()

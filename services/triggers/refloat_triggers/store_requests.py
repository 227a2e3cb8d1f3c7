"""Asks an executor about files and content, because only executors have the store's credentials."""

import zlib
from typing import Final

from nats.errors import NoRespondersError
from pydantic_core import to_json

from refloat.bus.connection import Bus
from refloat.bus.discovery import not_running_message
from refloat.common.errors import Unreachable
from refloat.protocol.catalog import Entry, Listing, StoreRequest

_TIMEOUT: Final = 60


async def ask_store(bus: Bus, entry: Entry, request: StoreRequest) -> Listing:
    """Raises Unreachable if no executor answers."""
    backend, request.project = entry.latest.backend, entry.project
    try:
        reply = await bus.nc.request(bus.topology.store(backend), to_json(request), _TIMEOUT)
    except NoRespondersError:
        raise Unreachable(not_running_message(f"executor.{backend}")) from None
    except TimeoutError:
        raise Unreachable(f"no executor has answered in {_TIMEOUT}s") from None
    return Listing.model_validate_json(zlib.decompress(reply.data))

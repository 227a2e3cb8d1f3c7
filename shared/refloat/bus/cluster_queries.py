"""Asks an executor about its cluster, for callers that have no credentials for the cluster."""

from typing import Final

from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.common.errors import Unreachable
from refloat.common.model import Json

_LOOKUP_TIMEOUT: Final = 8


async def look_up(bus: Bus, question: tuple[str, ...]) -> Json:
    """Ask an executor about its cluster. Raises Unreachable if none answers, or it cannot tell."""
    try:
        message = await bus.nc.request(bus.topology.lookups, to_json(question), _LOOKUP_TIMEOUT)
    except BUS_ERRORS:
        raise Unreachable("no executor of the kubernetes back end answers") from None
    reply = read_json(message.data)
    if "error" in reply:
        raise Unreachable(reply["error"])
    return reply["answer"]

"""Asks an executor about its cluster, for those who hold no credentials."""

from typing import Final

from pydantic_core import to_json

from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.common.errors import Unreachable
from refloat.common.model import Json

_TIMEOUT: Final = 8


async def look_up(bus: Bus, question: tuple[str, ...]) -> Json:
    try:
        reply = read_json(
            (await bus.nc.request(bus.topology.lookups, to_json(question), _TIMEOUT)).data
        )
    except BUS_ERRORS:
        raise Unreachable("no executor of the kubernetes back end answers") from None
    if "error" in reply:
        raise Unreachable(reply["error"])
    return reply["answer"]

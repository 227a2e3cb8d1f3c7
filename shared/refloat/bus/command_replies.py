"""Stores the replies to commands that no journal records.

Those are the refusals, and the replies to the commands of a run that has been deleted. A sender
repeats a command until it gets a reply, so a copy may arrive after the first was refused or after
its run was deleted. The copy must get the same reply, and must not be applied.
"""

from contextlib import suppress
from typing import Final

from nats.js.errors import APIError, NotFoundError
from pydantic_core import from_json, to_json

from refloat.bus.connection import Bus
from refloat.protocol.attempt_names import PROJECT
from refloat.protocol.events import CommandAccepted, CommandRefused

REPLY_TTL: Final = 86_400
"""How many seconds a reply is kept."""


async def find_reply(
    bus: Bus, run_id: str, command_id: str
) -> CommandAccepted | CommandRefused | None:
    bucket = bus.topology.replies_bucket
    try:
        # This asks the stream's leader. A direct get could be answered by a replica that lags.
        stored = await bus.js.get_last_msg(
            f"KV_{bucket}", f"$KV.{bucket}.{_key(run_id, command_id)}"
        )
    except NotFoundError:
        return None
    fields = from_json(stored.data or b"")
    if fields["type"] == "CommandRefused":
        return CommandRefused(**fields)
    return CommandAccepted(**fields)


async def store_reply(bus: Bus, reply: CommandAccepted | CommandRefused) -> None:
    key = _key(reply.run_id or "", reply.command_id)
    # A server whose storage is full refuses the write, and deleting runs must still work then.
    with suppress(APIError):
        await bus.put(bus.topology.replies_bucket, key, to_json(reply))


def _key(run_id: str, command_id: str) -> str:
    return f"{PROJECT}.{run_id}.{command_id}"

"""Stores the replies to commands that no journal records.

Those are the refusals, and the replies to the commands of a run that has been deleted. A sender
may repeat a command that got no reply, so a copy may arrive after the first was refused or after
its run was deleted. The copy must get the same reply, and must not be applied.

The same bucket records which request each of the gateway's idempotency keys was used for.
"""

from contextlib import suppress
from typing import Final

from nats.js.errors import APIError
from pydantic_core import from_json, to_json

from refloat.bus.connection import Bus
from refloat.bus.publisher import SequenceConflict
from refloat.protocol.events import CommandAccepted, CommandRefused

REPLY_TTL: Final = 86_400
"""How many seconds a reply is kept."""
_KEYS: Final = "_keys"
"""It takes the place of a run's id, and cannot be one."""


async def find_reply(
    bus: Bus, run_id: str, command_id: str
) -> CommandAccepted | CommandRefused | None:
    if (
        stored := await bus.get_from_leader(bus.topology.replies_bucket, _key(run_id, command_id))
    ) is None:
        return None
    fields = from_json(stored)
    if fields["type"] == "CommandRefused":
        return CommandRefused(**fields)
    return CommandAccepted(**fields)


async def store_reply(bus: Bus, reply: CommandAccepted | CommandRefused) -> None:
    key = _key(reply.run_id or "", reply.command_id)
    # A server whose storage is full refuses the write, and deleting runs must still work then.
    with suppress(APIError):
        await bus.put(bus.topology.replies_bucket, key, to_json(reply))


async def find_command_id(bus: Bus, key_digest: str) -> str | None:
    """The id of the command for which an idempotency key was used, if it was."""
    stored = await bus.get_from_leader(bus.topology.replies_bucket, _key(_KEYS, key_digest))
    return None if stored is None else stored.decode()


async def bind_key(bus: Bus, key_digest: str, command_id: str) -> str:
    """Give an idempotency key to a command unless one has it, and return the id of its holder."""
    try:
        await bus.put(bus.topology.replies_bucket, _key(_KEYS, key_digest), command_id.encode(), 0)
    except SequenceConflict:
        return await find_command_id(bus, key_digest) or command_id
    except APIError:
        pass  # The storage is full. The command's id still keeps it from being applied twice.
    return command_id


def _key(run_id: str, command_id: str) -> str:
    return f"{run_id}.{command_id}"

"""Answers to commands that no journal records: refusals, and those of a run that is deleted.

A sender repeats a command until it hears an answer, so a copy may arrive after the first was
refused or its run was deleted. The copy must get the same answer, and must not be applied.
"""

from contextlib import suppress
from typing import Final

from nats.js.errors import APIError, NotFoundError
from pydantic_core import from_json, to_json

from refloat.bus.connection import Bus
from refloat.protocol.attempt_names import PROJECT
from refloat.protocol.events import CommandAccepted, CommandRefused

KEPT_FOR: Final = 86_400


async def find_reply(
    bus: Bus, run_id: str, command_id: str
) -> CommandAccepted | CommandRefused | None:
    bucket = bus.topology.answers_bucket
    try:
        # Not a direct get: only the stream's leader is sure to know.
        stored = await bus.js.get_last_msg(
            f"KV_{bucket}", f"$KV.{bucket}.{_key(run_id, command_id)}"
        )
    except NotFoundError:
        return None
    fields = from_json(stored.data or b"")
    return (CommandRefused if fields["type"] == "CommandRefused" else CommandAccepted)(**fields)


async def store_reply(bus: Bus, answer: CommandAccepted | CommandRefused) -> None:
    key = _key(answer.run_id or "", answer.command_id)
    with suppress(APIError):  # With its storage full, a server must still let runs be deleted.
        await bus.put(bus.topology.answers_bucket, key, to_json(answer))


def _key(run_id: str, command_id: str) -> str:
    return f"{PROJECT}.{run_id}.{command_id}"

"""Sends a command to the scheduler and waits for the reply. The client and the gateway use it.

The command is stored in a stream, but the reply is a plain NATS message, which can be lost. So the
command is published again until a reply comes. Every copy has the same `command_id`, so the
scheduler applies it once and gives each copy the same answer.
"""

import uuid
from contextlib import suppress
from typing import Final, get_args

from nats.js.errors import NotFoundError

from refloat.bus.connection import Bus, read_json
from refloat.bus.discovery import any_replica
from refloat.bus.scan import subscribed
from refloat.client.bus_errors import call_bus, translating_errors
from refloat.common.errors import Refused, Unreachable
from refloat.plan.model import BackendName
from refloat.protocol.events import Command, CommandAccepted, CommandRefused, RunRetryRequested

_COPIES: Final = 3
"""How many times a command is published, at even intervals within its timeout."""
_TIMEOUT: Final = 15
_RESUME_TIMEOUT: Final = 60
"""Longer, because the compiler and an executor may check a resume before it is answered."""


async def send_command(bus: Bus, command: Command) -> CommandAccepted:
    """Return the scheduler's acceptance. Raises Refused, or Unreachable if no reply comes."""
    command.command_id = command.command_id or uuid.uuid4().hex
    subject = bus.topology.command(command.type)
    is_resume = isinstance(command, RunRetryRequested)
    timeout = _RESUME_TIMEOUT if is_resume else _TIMEOUT
    with translating_errors(bus):
        data = await bus.encode(command)
        async with subscribed(bus, bus.topology.reply(command.command_id)) as replies:
            sent = 0
            while sent < _COPIES or (is_resume and await _is_any_executor_checking(bus)):
                if sent < _COPIES:
                    await call_bus(bus, lambda: bus.js.publish(subject, data))
                    sent += 1
                with suppress(TimeoutError):
                    message = await replies.next(timeout / _COPIES)
                    reply = await bus.fetch_stored(read_json(message.data))
                    if reply["type"] == "CommandRefused":
                        refusal = CommandRefused.model_validate(reply)
                        raise Refused(refusal.code, refusal.message, refusal.problems)
                    return CommandAccepted.model_validate(reply)
    raise Unreachable(
        f"no answer came in {timeout}s. The command for run {command.run_id} is stored, and "
        f"applies once a scheduler {'and the others are' if is_resume else 'is'} running."
    )


async def _is_any_executor_checking(bus: Bus) -> bool:
    """Whether a live executor holds an unacked check request.

    A check takes long if much data has changed, so a resume waits past its timeout for one.
    """
    for backend in get_args(BackendName):
        queue = bus.topology.checks(backend)
        with suppress(NotFoundError):
            info = await bus.js.consumer_info(queue.stream, queue.name)
            if info.num_ack_pending and await any_replica(bus, f"executor.{backend}"):
                return True
    return False

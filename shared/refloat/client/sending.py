"""Sends a command to the scheduler and waits for the reply. The client and the gateway use it.

The command is stored in a stream, which delivers it until a scheduler has answered. So a slow reply
is no reason to send it again, and a copy would only add to the scheduler's work. But the reply is a
plain NATS message, which is lost if it comes while this client is disconnected. After a reconnect a
copy therefore asks for it again. The copy has the same `command_id`, so it is not applied twice.
"""

import time
import uuid
from contextlib import AsyncExitStack, suppress
from typing import Final, get_args

from nats.js.errors import APIError, NoStreamResponseError, NotFoundError

from refloat.bus import command_replies
from refloat.bus.connect import not_permitted
from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.bus.discovery import any_replica
from refloat.bus.scan import Inbox, subscribed
from refloat.bus.storage_limit import FULL, is_reported_full
from refloat.client.bus_errors import call_bus, translating_errors
from refloat.common.errors import Refused, Unreachable
from refloat.plan.model import BackendName
from refloat.protocol.commands import is_urgent
from refloat.protocol.events import Command, CommandAccepted, CommandRefused, RunRetryRequested

_TIMEOUT: Final = 15
_RESUME_TIMEOUT: Final = 60
"""Longer, because the compiler and an executor may check a resume before it is answered."""
_LOOK_INTERVAL: Final = 1
"""Seconds of silence after which the sender looks for signs that the reply was lost."""


class Unanswered(Unreachable):
    """A command got no reply, and it may have been applied or may still be."""


class Interrupted(Unreachable):
    """The gateway itself has not answered, or not to the end. Another try may fare better."""

    def __init__(self, message: str, *, was_sent: bool = True) -> None:
        super().__init__(message)
        self.was_sent = was_sent


async def send_command(bus: Bus, command: Command) -> CommandAccepted:
    """Return the scheduler's acceptance, or raise Refused.

    If no reply comes it raises Unanswered, or a plain Unreachable if the command cannot apply.
    """
    command_id = command.command_id = command.command_id or uuid.uuid4().hex
    async with AsyncExitStack() as stack:
        try:
            with translating_errors(bus):
                data = await bus.encode(command)
                replies = await stack.enter_async_context(
                    subscribed(bus, bus.topology.reply(command_id))
                )
        except Unreachable as error:
            raise _no_reply(command, error, may_be_stored=False) from None
        reconnects = bus.reconnects
        try:
            await _publish(bus, command, data)
        except Refused as error:
            if error.code != "full" or not is_urgent(command):
                raise
            if (reply := await _send_urgently(bus, data)) is None:
                reason = f"{FULL}, and no scheduler has answered"
                raise _no_reply(command, reason, may_be_stored=True) from None
        else:
            reply = await _wait_for_reply(bus, command, data, replies, reconnects)
    if isinstance(reply, CommandRefused):
        raise Refused(reply.code, reply.message, reply.problems)
    return reply


async def _send_urgently(bus: Bus, data: bytes) -> CommandAccepted | CommandRefused | None:
    """Give a command straight to a scheduler, which takes no room on the server."""
    with suppress(*BUS_ERRORS):
        reply = await bus.nc.request(bus.topology.urgent_commands, data, _TIMEOUT)
        return await _read_reply(bus, reply.data)
    return None


async def _publish(bus: Bus, command: Command, data: bytes) -> None:
    """Have the stream store a command. If its ack is lost, the stream drops the second try."""
    subject, headers = bus.topology.command(command.type), {"Nats-Msg-Id": uuid.uuid4().hex}
    undecided = 0

    async def publish() -> None:
        nonlocal undecided
        undecided += 1
        try:
            await bus.js.publish(subject, data, headers=headers)
        except (APIError, NoStreamResponseError):  # The server says that it stored nothing.
            undecided -= 1
            raise

    try:
        await call_bus(bus, publish)
    except (Unreachable, Refused) as error:
        if isinstance(error, Refused) and not undecided:
            raise
        raise _no_reply(command, error, may_be_stored=undecided > 0) from None


async def _wait_for_reply(
    bus: Bus, command: Command, data: bytes, replies: Inbox, reconnects: int
) -> CommandAccepted | CommandRefused:
    """`reconnects` is the bus's count from before the command was published."""
    is_resume = isinstance(command, RunRetryRequested)
    timeout = _RESUME_TIMEOUT if is_resume else _TIMEOUT
    deadline = time.monotonic() + timeout
    may_be_stuck = is_urgent(command)
    while True:
        try:
            message = await replies.next(_LOOK_INTERVAL)
        except TimeoutError:
            pass
        else:
            return await _read_reply(bus, message.data)
        is_deaf = ("subscribe", bus.topology.reply("*")) in bus.denials.refused
        is_late = is_deaf or time.monotonic() > deadline
        with suppress(*BUS_ERRORS, Unreachable, Refused):
            # A scheduler acks a command before it refuses it, so a crash can lose that reply.
            stored = await command_replies.find_reply(bus, command.run_id, command.command_id or "")
            if isinstance(stored, CommandRefused):
                return stored
            if may_be_stuck and await is_reported_full(bus):
                # The stored copy may yet be accepted, so only an acceptance of this one is final.
                if isinstance(reply := await _send_urgently(bus, data), CommandAccepted):
                    return reply
                may_be_stuck = reply is None
            if (now := bus.reconnects) != reconnects:
                await _publish(bus, command, data)
                reconnects, is_late = now, False
            if is_late and is_resume and await _is_any_executor_checking(bus):
                continue
        if is_late:
            needed = "a scheduler and the other services are" if is_resume else "a scheduler is"
            reason = f"no answer came in {timeout}s. Check that {needed} running."
            reason = not_permitted(bus) or reason
            raise _no_reply(command, reason, may_be_stored=True)


async def _read_reply(bus: Bus, data: bytes) -> CommandAccepted | CommandRefused:
    envelope = read_json(data)
    if envelope["type"] == "CommandRefused":
        return CommandRefused.model_validate(envelope)
    with translating_errors(bus):
        reply = CommandAccepted.model_validate(await bus.fetch_stored(envelope))
    if "stored" in envelope:  # It is a long forecast, which is for this sender alone.
        await bus.blobs.discard(envelope["stored"])
    return reply


def _no_reply(command: Command, reason: object, *, may_be_stored: bool) -> Unreachable:
    """The error for a command with no reply, which says whether the command may apply."""
    why = str(reason).rstrip(".")
    if not may_be_stored or (isinstance(command, RunRetryRequested) and command.dry_run):
        return Unreachable(f"{why}. This command changed nothing, and will not.")
    return Unanswered(
        f"{why}. The command for run {command.run_id} may have been applied, or may still be."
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

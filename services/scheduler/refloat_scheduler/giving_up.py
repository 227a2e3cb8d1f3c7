"""Deals with an input that hits a bug in the scheduler, or a journal that cannot be read.

A command is answered at once. A report is tried a few times, and then becomes a dead letter, which
fails its node. If even that cannot be done, the run fails.
"""

from contextlib import aclosing, suppress

from nats.aio.msg import Msg

from refloat.bus.connection import Bus, Malformed
from refloat.bus.dead_letters import dead_letter
from refloat.bus.journal import Journal
from refloat.protocol.events import (
    Command,
    CommandAccepted,
    CommandRefused,
    Event,
    NodeEvent,
    RunDeleteRequested,
)
from refloat.protocol.internal import Compilation
from refloat.service.delivery import TRIES
from refloat_scheduler import last_resort
from refloat_scheduler.outbox import Outbox


async def give_up_on(
    bus: Bus, outbox: Outbox, raw: Msg, message: Event | None, error: Exception
) -> bool:
    """Return False if the input should be tried again first."""
    if isinstance(message, Command):
        message.command_id = message.command_id or f"_{message.run_uid}"  # Retention gives none.
        if isinstance(message, RunDeleteRequested):
            reply = await last_resort.apply_urgent(bus, outbox, message)
        else:
            reply = await _find_in_journal(bus, message) or _refusal(message, error)
        await last_resort.answer(bus, raw, reply)
    elif message is not None:
        if raw.metadata.num_delivered < TRIES:
            return False
        if not isinstance(message, NodeEvent | Compilation):
            await last_resort.fail_run(bus, outbox, message.run_id, error)
        await dead_letter(bus, raw, f"the scheduler failed on it: {error!r}")
    return True


async def _find_in_journal(bus: Bus, command: Command) -> CommandAccepted | None:
    """The fault may have come after the command was committed, and then it stands."""
    run_id, command_id = command.run_id, command.command_id or ""
    with suppress(Malformed):
        async with aclosing(Journal(bus, run_id).read()) as commits:
            async for commit in commits:
                for event in commit:
                    if getattr(event, "command_id", None) == command_id:
                        return CommandAccepted(
                            run_id=run_id, command_id=command_id, epoch=event.epoch
                        )
    return None


def _refusal(command: Command, error: Exception) -> CommandRefused:
    if isinstance(error, Malformed):
        reason = f"the journal of run {command.run_id} cannot be read: {error}."
    else:
        reason = f"the scheduler failed on this command: {error!r}. Report it as a bug."
    return CommandRefused(
        run_id=command.run_id,
        command_id=command.command_id or "",
        code="internal",
        message=f"{reason} `refloat cancel --force` ends the run in any case.",
    )

"""Reads users' commands, and forwards the valid ones to their run's partition.

Any NATS client may publish a command, so nothing about one is trusted. An invalid command is
refused and kept as a dead letter. A valid one is acked only after the partition's stream has stored
it, so a crash here cannot lose it.

One run's commands are forwarded in order, by one asyncio task. Different runs have different tasks,
so a command that is slow to read holds up only its own run.
"""

import asyncio
import re
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import structlog
from nats.aio.msg import Msg
from nats.errors import ConnectionClosedError
from pydantic_core import to_json

from refloat.bus import command_replies
from refloat.bus.connection import BUS_ERRORS, Bus, Malformed, read_json, retry_bus_call
from refloat.bus.consumer import Consumer
from refloat.bus.dead_letters import dead_letter
from refloat.bus.journal import Journal
from refloat.bus.run_index import RunIndex
from refloat.common import aio
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote, suggest
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.protocol.commands import build_command
from refloat.protocol.events import (
    COMMAND_ID_PATTERN,
    COMMANDS,
    FORMAT_VERSION,
    RUN_ID_PATTERN,
    Command,
    CommandRefused,
    RunCancelRequested,
    RunDeleteRequested,
    RunSubmitted,
)
from refloat.service.held_messages import HeldMessages
from refloat_scheduler.last_resort import answer, apply_urgent
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.storage_check import StorageCheck
from refloat_scheduler.urgent_commands import UrgentCommands

_KINDS: Final[dict[str, type[Command]]] = {kind.__name__: kind for kind in COMMANDS}
_MAX_UNACKED: Final = 256
"""The most commands that one scheduler holds in memory."""
_READS: Final = 3
"""How often a large command's blob may fail to arrive from a server that is otherwise answering."""

log = structlog.get_logger()


class CommandReader:
    def __init__(
        self,
        bus: Bus,
        outbox: Outbox,
        settings: Settings,
        default_backend: Callable[[], BackendName],
    ) -> None:
        self._bus, self._outbox, self._default_backend = bus, outbox, default_backend
        self._urgent = UrgentCommands(bus, outbox)
        self._storage_check = StorageCheck(bus, settings.nats_storage)
        self._held = HeldMessages(bus.topology.commands)
        self._inboxes: dict[str, deque[Msg]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._consumer = Consumer(
            bus, bus.topology.commands, self._receive, lambda: _MAX_UNACKED - len(self._held)
        )

    async def start(self) -> None:
        await self._urgent.start()
        await self._consumer.start()
        self._held.start()

    async def stop(self) -> None:
        """Give the commands in hand a moment to be forwarded, and nak the rest."""
        try:
            await self._urgent.stop()
            await self._consumer.stop()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=2)
        finally:
            await aio.cancel_and_wait(*self._tasks)
            await self._held.stop()

    def _receive(self, raw: Msg) -> None:
        run_id = _run_of(raw)
        if not self._held.add(raw):
            return
        if run_id not in self._inboxes:
            task = asyncio.create_task(self._drain_inbox(run_id))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._inboxes.setdefault(run_id, deque()).append(raw)

    async def _drain_inbox(self, run_id: str) -> None:
        while inbox := self._inboxes[run_id]:
            raw = inbox.popleft()
            try:
                await self._handle(raw)
            except ConnectionClosedError:
                return  # The service is about to exit, and says why.
            except Exception:  # The command is not acked, so it will be delivered again.
                log.exception("a command could not be refused", run=run_id)
            self._held.remove(raw)
            self._consumer.wake()
        del self._inboxes[run_id]

    async def _handle(self, raw: Msg) -> None:
        """Forward the command or refuse it. Only an outage of the bus is waited out."""
        fields: Json = None
        try:
            fields = read_json(raw.data)
            await retry_bus_call(lambda: self._forward(raw, fields))
        except (Malformed, Refused) as error:
            await self._refuse(raw, fields, error)
        except ConnectionClosedError:
            raise
        except Exception as error:  # Another try would fail in the same way.
            log.exception("the scheduler failed on a command")
            message = f"the scheduler failed on this command: {error!r}. Report it as a bug."
            await self._refuse(raw, fields, Malformed(message))

    async def _fetch(self, fields: Json) -> Json:
        """Return all of a command's fields, from its blob if it has one."""
        for _ in range(_READS):
            try:
                return await self._bus.fetch_stored(fields)
            except BUS_ERRORS as error:
                reason = repr(error)
            # In an outage this raises too, so that the command is not blamed for it.
            await self._bus.last_position(f"OBJ_{self._bus.topology.blobs_bucket}")
        message = f"the stored object {fields['stored']!r} cannot be read ({reason})"
        raise Refused("invalid", f"{message}. Send the command again.")

    async def _forward(self, raw: Msg, fields: Json) -> None:
        command = _read(await self._fetch(fields), raw.subject)
        if isinstance(command, RunSubmitted):
            await self._check_room(command)
        elif isinstance(command, RunDeleteRequested) and (
            run := await RunIndex(self._bus).get(command.run_id)
        ):
            await self._storage_check.check_store(run.backend)
        if re.fullmatch(rf"{command.run_id}/[\w-]+", str(fields.get("stored")), re.ASCII):
            await self._bus.blobs.register(fields["stored"])
        # A command without an id gets one from its place in the stream, so that it too applies
        # only once if it is delivered again.
        stamp = f"{raw.metadata.sequence.stream}-{raw.metadata.timestamp.timestamp() * 1e6:.0f}"
        command.command_id = command.command_id or f"_{stamp}"
        command.run_uid = ""
        if isinstance(command, RunSubmitted):
            command.run_uid = secrets.token_hex(8)
            command.backend = command.backend or self._default_backend()
        if isinstance(command, RunCancelRequested) and command.force:
            # It goes past the run's writer, which may be what is stuck.
            reply = await apply_urgent(self._bus, self._outbox, command)
            await answer(self._bus, raw, reply)
        else:
            await self._bus.report(command, f"command.{stamp}")
            await raw.ack()

    async def _check_room(self, command: RunSubmitted) -> None:
        """A repeated submission starts nothing, so it is let through although there is no room."""
        shortage = await self._storage_check.shortage(command.backend or self._default_backend())
        if shortage and not await Journal(self._bus, command.run_id).end():
            fix = "Make room with `refloat delete` or REFLOAT_RETENTION, or enlarge it."
            raise Refused("full", f"there is no room for a new run: {shortage}. {fix}")

    async def _earlier_refusal(self, fields: Json) -> CommandRefused | None:
        if not isinstance(fields, dict) or "stored" not in fields:
            return None
        run_id, command_id = str(fields.get("run_id", "")), str(fields.get("command_id", ""))
        if re.fullmatch(RUN_ID_PATTERN, run_id) and re.fullmatch(COMMAND_ID_PATTERN, command_id):
            reply = await command_replies.find_reply(self._bus, run_id, command_id)
            return reply if isinstance(reply, CommandRefused) else None
        return None

    async def _refuse(self, raw: Msg, fields: Json, error: Malformed | Refused) -> None:
        # The sender of a refused command removes its blob, so a copy of it cannot be read.
        if earlier := await retry_bus_call(lambda: self._earlier_refusal(fields)):
            await retry_bus_call(lambda: answer(self._bus, raw, earlier))
            return
        code = error.code if isinstance(error, Refused) else "invalid"
        # When storage is short, a dead letter would use up more. A sender who gets a reply does not
        # need one.
        told = code in ("full", "store") and fields.get("command_id")
        await retry_bus_call(
            lambda: raw.ack_sync(5) if told else dead_letter(self._bus, raw, str(error))
        )
        command_id = fields.get("command_id") if isinstance(fields, dict) else None
        if isinstance(command_id, str) and re.fullmatch(COMMAND_ID_PATTERN, command_id):
            run_id = fields["run_id"][:100] if isinstance(fields.get("run_id"), str) else None
            reply = CommandRefused(
                run_id=run_id, command_id=command_id, code=code, message=str(error)[:2000]
            )
            # The refusal is stored, or a late copy of the command might fare better and be applied.
            if isinstance(error, Refused) and re.fullmatch(RUN_ID_PATTERN, run_id or ""):
                await retry_bus_call(lambda: command_replies.store_reply(self._bus, reply))
            subject = self._bus.topology.reply(command_id)
            await retry_bus_call(lambda: self._bus.nc.publish(subject, to_json(reply)))


def _run_of(raw: Msg) -> str:
    """The id of the run that a command names, or "" if it names none."""
    with suppress(Malformed):
        fields = read_json(raw.data)
        if isinstance(fields, dict) and isinstance(run_id := fields.get("run_id"), str):
            return run_id
    return ""


def _read(fields: Json, subject: str) -> Command:
    if not isinstance(fields, dict):
        raise Malformed("a command is a JSON object")
    name = str(fields.get("type"))
    if name not in _KINDS:
        raise Malformed(
            f"type: {quote(name)} is not a command. {suggest(name, _KINDS, 'commands')}"
        )
    if not subject.endswith(f".commands.{name}"):
        raise Malformed(f"type: a {name} was published on {subject}. The subject ends in its type.")
    # Commands mean the same in every stored format so far.
    if fields.get("version", 1) not in range(1, FORMAT_VERSION + 1):
        raise Malformed(f"version: {quote(fields['version'])} is not known. Leave it out.")
    try:
        return build_command(_KINDS[name], **fields | {"version": FORMAT_VERSION})
    except Refused as error:
        raise Malformed(error.message) from None

"""Reads users' commands, and forwards the valid ones to their run's partition.

Any NATS client may publish a command, so nothing about one is trusted. An invalid command is
refused and kept as a dead letter. A valid one is acked only after the partition's stream has stored
it, so a crash here cannot lose it.
"""

import asyncio
import re
import secrets
from collections.abc import Callable
from typing import Final

from nats.aio.msg import Msg
from pydantic_core import to_json

from refloat.bus import command_replies
from refloat.bus.connection import Bus, Malformed, read_json, retry_bus_call
from refloat.bus.consumer import Consumer
from refloat.bus.journal import Journal
from refloat.bus.run_index import RunIndex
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
    RunDeleteRequested,
    RunSubmitted,
)
from refloat_scheduler.storage_check import StorageCheck

_KINDS: Final[dict[str, type[Command]]] = {kind.__name__: kind for kind in COMMANDS}
_MAX_UNACKED: Final = 64
"""How many commands are fetched ahead of the one that is being forwarded."""


class CommandReader:
    """Forwards one command at a time, so that a sender's commands stay in order."""

    def __init__(
        self, bus: Bus, settings: Settings, default_backend: Callable[[], BackendName]
    ) -> None:
        self._bus, self._default_backend = bus, default_backend
        self._storage_check = StorageCheck(bus, settings.nats_storage)
        self.held: asyncio.Queue[Msg] = asyncio.Queue()
        self.consumer = Consumer(
            bus,
            bus.topology.commands,
            self.held.put_nowait,
            lambda: _MAX_UNACKED - self.held.qsize(),
        )

    async def run(self) -> None:
        while True:
            raw = await self.held.get()
            await retry_bus_call(lambda: self._forward(raw))  # noqa: B023  It is awaited at once.
            self.held.task_done()
            self.consumer.wake()

    async def _forward(self, raw: Msg) -> None:
        fields: Json = None
        try:
            fields = read_json(raw.data)
            command = _read(await self._bus.fetch_stored(fields), raw.subject)
            if isinstance(command, RunSubmitted):
                await self._check_room(command)
            elif isinstance(command, RunDeleteRequested) and (
                run := await RunIndex(self._bus).get(command.run_id)
            ):
                await self._storage_check.check_store(run.backend)
        except (Malformed, Refused) as error:
            # When storage is short, a dead letter would use up more. A sender who gets a reply
            # does not need one.
            code = error.code if isinstance(error, Refused) else "invalid"
            told = code in ("full", "store") and fields.get("command_id")
            await (raw.ack_sync(5) if told else self._bus.dead_letter(raw, str(error)))
            await self._refuse(fields, code, str(error))
            return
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
        await self._bus.report(command, f"command.{stamp}")
        await raw.ack()

    async def _check_room(self, command: RunSubmitted) -> None:
        """A repeated submission starts nothing, so it is let through although there is no room."""
        shortage = await self._storage_check.shortage(command.backend or self._default_backend())
        if shortage and not await Journal(self._bus, command.run_id).end():
            fix = "Make room with `refloat delete` or REFLOAT_RETENTION, or enlarge it."
            raise Refused("full", f"there is no room for a new run: {shortage}. {fix}")

    async def _refuse(self, fields: Json, code: str, message: str) -> None:
        command_id = fields.get("command_id") if isinstance(fields, dict) else None
        if isinstance(command_id, str) and re.fullmatch(COMMAND_ID_PATTERN, command_id):
            run_id = fields["run_id"][:100] if isinstance(fields.get("run_id"), str) else None
            reply = CommandRefused(
                run_id=run_id, command_id=command_id, code=code, message=message[:2000]
            )
            # The refusal is stored, or a late copy of the command might find room and be applied.
            if code != "invalid" and re.fullmatch(RUN_ID_PATTERN, run_id or ""):
                await command_replies.store_reply(self._bus, reply)
            await self._bus.nc.publish(self._bus.topology.reply(command_id), to_json(reply))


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
    return build_command(_KINDS[name], **fields | {"version": FORMAT_VERSION})

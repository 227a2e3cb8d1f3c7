"""Reads users' commands, and forwards the valid ones to their run's partition.

Any NATS client may publish a command, so nothing about one is trusted. An invalid command is
refused and kept as a dead letter. A valid one is acked only after the partition's stream has stored
it, so a crash here cannot lose it.

One run's commands are forwarded in order, by one asyncio task. Different runs have different tasks,
so a command that is slow to read holds up only its own run.
"""

import asyncio
import json
import re
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

import structlog
from nats.aio.msg import Msg
from nats.errors import ConnectionClosedError
from pydantic_core import to_json

from refloat.bus import command_replies
from refloat.bus.catalog import Catalog
from refloat.bus.connection import BUS_ERRORS, NAME_CHARS, Bus, Malformed, read_json, retry_bus_call
from refloat.bus.consumer import Consumer
from refloat.bus.dead_letters import dead_letter
from refloat.bus.journal import Journal
from refloat.bus.run_index import RunIndex
from refloat.common import aio
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote, suggest
from refloat.common.teams import DEFAULT_PROJECT
from refloat.common.values import valid_unicode
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.protocol import trace_context
from refloat.protocol.commands import build_command, no_such_run
from refloat.protocol.events import (
    COMMAND_ID_PATTERN,
    COMMANDS,
    FORMAT_VERSION,
    RUN_ID_PATTERN,
    Command,
    CommandAccepted,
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
_IN_A_SUBJECT: Final = re.compile(r"(?=.{1,200}$)[\w:/@+=-]+(\.[\w:/@+=-]+)*")
"""An id that is not valid is still answered, if it can be a part of a subject."""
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
        self._config, self._has_noted_projects = OperatorFile(settings), False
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
            whole = await retry_bus_call(lambda: self._fetch(fields))
            if whole is not fields and isinstance(whole, dict):  # Its envelope may lack the ids.
                fields |= {name: whole[name] for name in ("run_id", "command_id") if name in whole}
            await retry_bus_call(lambda: self._forward(raw, whole, _stored_name(fields)))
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

    async def _forward(self, raw: Msg, fields: Json, stored: str | None) -> None:
        command = _read(fields, raw.subject)
        given = {name.lower(): value for name, value in (raw.headers or {}).items()}
        command.traceparent = trace_context.valid(
            given.get(trace_context.HEADER, command.traceparent)
        )
        # A blob goes with its run, so without a run it would stay for ever.
        if (
            stored
            and not isinstance(command, RunSubmitted)
            and not await self._exists(command.run_id)
        ):
            raise no_such_run(command.run_id)
        if isinstance(command, RunSubmitted):
            project = command.project = command.chosen_project
            if command.pipeline:
                await Catalog(self._bus, project).fill(command)
            await self._admit(project, command.backend or self._default_backend())
            await self._check_room(command)
        elif isinstance(command, RunDeleteRequested) and (
            run := await RunIndex(self._bus).get(command.run_id)
        ):
            await self._storage_check.check_store(run.backend)
        if stored:
            await self._bus.blobs.adopt(command.run_id, stored)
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

    async def _admit(self, project: str, backend: BackendName) -> None:
        self._config.current.check_project(project, backend)
        if project != DEFAULT_PROJECT and not self._has_noted_projects:
            await RunIndex(self._bus).note_second_project()
            self._has_noted_projects = True

    async def _check_room(self, command: RunSubmitted) -> None:
        """A repeated submission starts nothing, so it is let through although there is no room."""
        shortage = await self._storage_check.shortage(command.backend or self._default_backend())
        if shortage and not await self._exists(command.run_id):
            fix = "Make room with `refloat delete` or REFLOAT_RETENTION, or enlarge it."
            raise Refused("full", f"there is no room for a new run: {shortage}. {fix}")

    async def _exists(self, run_id: str) -> bool:
        return bool(await Journal(self._bus, run_id).end())

    async def _earlier_reply(self, fields: Json) -> CommandAccepted | CommandRefused | None:
        if _stored_name(fields) is None:
            return None
        run_id, command_id = str(fields.get("run_id", "")), str(fields.get("command_id", ""))
        if re.fullmatch(RUN_ID_PATTERN, run_id) and re.fullmatch(COMMAND_ID_PATTERN, command_id):
            return await command_replies.find_reply(self._bus, run_id, command_id)
        return None

    async def _discard_blob(self, fields: Json) -> None:
        """Remove a refused command's blob. One that Refloat may need is left to go with its run."""
        if name := _stored_name(fields):
            run_id = str(fields.get("run_id"))
            is_orphan = re.fullmatch(RUN_ID_PATTERN, run_id) and not await self._exists(run_id)
            await self._bus.blobs.disown(name, run_id if is_orphan else None)

    async def _refuse(self, raw: Msg, fields: Json, error: Malformed | Refused) -> None:
        # A blob is removed with a refusal or with its run, and a copy of its command then cannot be
        # read.
        if earlier := await retry_bus_call(lambda: self._earlier_reply(fields)):
            await retry_bus_call(lambda: answer(self._bus, raw, earlier))
            return
        fields = fields if isinstance(fields, dict) else _salvage(raw.data)
        if (name := _stored_name(fields)) and "command_id" not in fields:
            with suppress(Malformed, *BUS_ERRORS):
                fields = _salvage(await self._bus.fetch_blob(name)) | fields
        code = error.code if isinstance(error, Refused) else "invalid"
        # When storage is short, a dead letter would use up more. A sender who gets a reply does not
        # need one.
        told = code in ("full", "store", "not_found", "forbidden") and fields.get("command_id")
        await retry_bus_call(
            lambda: raw.ack_sync(5) if told else dead_letter(self._bus, raw, str(error))
        )
        command_id, run_id = fields.get("command_id"), fields.get("run_id")
        command_id = str(command_id) if type(command_id) is int else command_id
        reply = None
        if isinstance(command_id, str) and _IN_A_SUBJECT.fullmatch(command_id):
            reply = CommandRefused(
                run_id=valid_unicode(run_id[:100]) if isinstance(run_id, str) else None,
                command_id=command_id,
                code=code,
                message=str(error)[:2000],
            )
            # The refusal is stored, or a late copy of the command might fare better and be applied,
            # or get another reply for lack of its blob.
            has_ids = re.fullmatch(RUN_ID_PATTERN, reply.run_id or "") and re.fullmatch(
                COMMAND_ID_PATTERN, command_id
            )
            if has_ids and (isinstance(error, Refused) or _stored_name(fields)):
                await retry_bus_call(partial(command_replies.store_reply, self._bus, reply))
        with suppress(*BUS_ERRORS):
            await self._discard_blob(fields)
        if reply:
            subject = self._bus.topology.reply(reply.command_id)
            await retry_bus_call(partial(self._bus.nc.publish, subject, to_json(reply)))


def _stored_name(fields: Json) -> str | None:
    name = fields.get("stored") if isinstance(fields, dict) else None
    return name if isinstance(name, str) and 0 < len(name) <= NAME_CHARS else None


def _salvage(data: bytes) -> dict[str, Json]:
    """The ids of a command that is not valid JSON, so that its sender can be told."""
    text = data.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            return {name: fields.get(name) for name in ("run_id", "command_id")}
    return dict(reversed(re.findall(r'"(run_id|command_id)"\s*:\s*"([^"\\]{1,200})"', text)))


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

"""The `Transport` that talks to the services over NATS. It has no roles: the bus is trusted."""

import copy
import getpass
import json
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final, Self, get_args

from nats.aio.msg import Msg
from nats.errors import NoRespondersError
from pydantic_core import to_json

from refloat.bus import audit_trail, discovery
from refloat.bus.access import Access
from refloat.bus.catalog import Catalog
from refloat.bus.connect import not_permitted
from refloat.bus.connection import BUS_ERRORS, Bus, read_json
from refloat.bus.discovery import not_running_message
from refloat.bus.pipeline_status import every_pipeline, status_of
from refloat.bus.pool_ledger import PoolLedger
from refloat.client import comparing
from refloat.client.bus_errors import call_bus, translating_errors
from refloat.client.bus_reader import BusReader
from refloat.client.event_data import encode_event
from refloat.client.installation import Diagnosis, Pool, pools_of
from refloat.client.sending import send_command
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json
from refloat.common.teams import DEFAULT_PROJECT
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.protocol.access import ApiToken, CreatedToken, NewToken
from refloat.protocol.audit_trail import AuditPage, AuditQuery
from refloat.protocol.events import Command, CommandAccepted, RunSubmitted
from refloat.protocol.internal import (
    ERROR_HEADER,
    Compilation,
    CompileRequest,
    Declared,
    FileRequest,
    Upload,
)
from refloat.protocol.pipelines import RUN_HEADER, PipelineRequest, RequestRefused, StoredPipeline
from refloat.protocol.projects import PROJECT_HEADER
from refloat.runs.comparisons import Comparison
from refloat.runs.models import RunSummary
from refloat.service import doctor

CHECK_TIMEOUT: Final = 45
_CHANGE_TIMEOUT: Final = 180
"""A deploy may compile a large codebase, and list a large bucket."""
_CHUNK_TIMEOUT: Final = 30
_DEAD_LETTERS_SHOWN: Final = 20


class BusTransport:
    def __init__(self, bus: Bus, settings: Settings, reader: BusReader) -> None:
        self.bus, self._settings, self.reader = bus, settings, reader

    @property
    def project(self) -> str:
        return self.reader.project

    def within(self, project: str) -> Self:
        other = copy.copy(self)
        other.reader = self.reader.within(project)
        return other

    async def close(self) -> None:
        with suppress(*BUS_ERRORS):
            await self.bus.nc.close()

    async def send(self, command: Command) -> CommandAccepted:
        command.by = self._sender(command.by)
        if isinstance(command, RunSubmitted):
            command.project = self.project
        return await send_command(self.bus, command)

    async def declared(self, submission: RunSubmitted) -> dict[str, Declared]:
        bus, checked = self.bus, submission.model_copy(update={"backend": None})
        checked.project = self.project
        # When a compiler starts, it rejects a relative path and says why.
        with translating_errors(bus), suppress(NoRespondersError):
            async with bus.blobs.for_check() as check_id:  # No submission may follow to own them.
                request = await bus.encode(CompileRequest(run_id=check_id, submission=checked))
                reply = await bus.nc.request(bus.topology.check_requests, request, CHECK_TIMEOUT)
                return Compilation.model_validate(await bus.decode(reply.data)).declared
        return {}

    async def read_file(
        self, run: RunSummary, request: FileRequest, executor: str | None
    ) -> AsyncGenerator[bytes, None]:
        topology = self.bus.topology
        subjects = [topology.executor(executor, "files")] if executor else []
        subjects.append(topology.files(run.backend))
        about = run.model_dump(include={"run_id", "run_uid", "project"})
        request = request.model_copy(update=about)
        while chunk := await self._read_chunk(subjects, request):
            request.offset += len(chunk)
            yield chunk

    async def _read_chunk(self, subjects: list[str], request: FileRequest) -> bytes:
        # Unlike pydantic, the json module can write and read a file name that is not UTF-8.
        data = json.dumps(dict(request), default=str).encode()
        for subject in subjects:
            with translating_errors(self.bus), suppress(NoRespondersError):
                return _data_of(await self.bus.nc.request(subject, data, _CHUNK_TIMEOUT))
        raise Unreachable(
            "no executor of the run's back end is running, and they keep the logs and artifacts. "
            "Start one with `refloat serve executor`."
        )

    async def compare(self, run_ids: Sequence[str]) -> Comparison:
        return await comparing.compare(self, self.reader, run_ids)

    async def choose_executor(self, backend: BackendName | None) -> str:
        roles = [f"executor.{each}" for each in ([backend] if backend else get_args(BackendName))]
        for role in roles:
            if found := await call_bus(self.bus, partial(discovery.any_replica, self.bus, role)):
                return found.id
        raise Unreachable(not_running_message(roles[0]))

    async def upload(self, executor: str, request: Upload, timeout: float) -> str:
        request.project, subject = self.project, self.bus.topology.executor(executor, "upload")
        with translating_errors(self.bus):
            return _data_of(await self.bus.nc.request(subject, to_json(request), timeout)).decode()

    async def pipelines(self) -> list[StoredPipeline]:
        return await call_bus(self.bus, lambda: every_pipeline(self.bus, self.project))

    async def pipeline(self, name: str) -> StoredPipeline:
        async def read() -> StoredPipeline:
            return await status_of(self.bus, (await self.catalog.entry(name))[0])

        return await call_bus(self.bus, read)

    async def stored_submission(self, reference: str) -> RunSubmitted:
        return await call_bus(self.bus, lambda: self.catalog.submission(reference))

    async def stored_source(self, name: str) -> str | None:
        return await call_bus(self.bus, lambda: self.catalog.source(name))

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.bus, self.project)

    async def change(self, verb: str, request: PipelineRequest) -> StoredPipeline:
        bus, stamp = self.bus, {"project": self.project, "by": self._sender(request.by)}
        with translating_errors(bus):
            async with bus.blobs.for_check() as check_id:
                request = request.model_copy(update=stamp | {"run_id": check_id})
                data = await bus.encode(request, share=False)
                try:
                    subject = bus.topology.pipelines(verb)
                    reply = await bus.nc.request(subject, data, _CHANGE_TIMEOUT)
                except NoRespondersError:
                    raise Unreachable(not_running_message("triggers")) from None
        if "code" not in (fields := read_json(reply.data)):
            return StoredPipeline.model_validate(fields)
        refused = RequestRefused.model_validate(fields)
        if refused.code == "unreachable":
            raise Unreachable(refused.message)
        raise Refused(refused.code, refused.message, refused.problems)

    async def publish(
        self, name: str, data: Json, event_id: str | None, run_id: str | None
    ) -> None:
        bus, payload = self.bus, encode_event(name, data, event_id, run_id)
        # The stream drops a repeat of an id whatever its subject, so the id has the name in it.
        message_id = f"{name}:{event_id or uuid.uuid4().hex}"
        headers = {RUN_HEADER: run_id} if run_id else {}
        if self.project != DEFAULT_PROJECT:
            headers[PROJECT_HEADER], message_id = self.project, f"{self.project}/{message_id}"
        headers["Nats-Msg-Id"], subject = message_id, bus.topology.event(name)
        await call_bus(bus, lambda: bus.js.publish(subject, payload, headers=headers))

    async def look_up(self, question: tuple[str, ...]) -> Json:
        return await discovery.look_up(self.bus, self.project, question)

    async def dry_run(self, compilation: Compilation) -> Compilation:
        bus, subject = self.bus, self.bus.topology.dry_run_requests
        with suppress(*BUS_ERRORS):
            async with bus.blobs.for_check() as check_id:
                own = compilation.model_copy(update={"run_id": check_id, "project": self.project})
                reply = await bus.nc.request(subject, await bus.encode(own), CHECK_TIMEOUT)
                return Compilation.model_validate(await bus.decode(reply.data))
        raise Unreachable("no executor of the kubernetes back end answered the dry run")

    async def diagnose(
        self, has_executor: Callable[[RunSummary], bool] = lambda _: True
    ) -> Diagnosis:
        findings = await doctor.examine(self.bus, self._settings, has_executor)
        total, letters = await doctor.dead_letters(self.bus, _DEAD_LETTERS_SHOWN)
        ok = all(finding.ok for finding in findings)
        return Diagnosis(ok=ok, findings=findings, dead_letters=letters, dead_letter_count=total)

    async def absences(self, roles: Iterable[str]) -> list[str]:
        with suppress(*BUS_ERRORS):
            if self.bus.nc.is_connected:
                down = [role for role in roles if not await discovery.any_replica(self.bus, role)]
                if down and (denied := not_permitted(self.bus)):
                    return [denied]
                return list(map(not_running_message, down))
        raise Unreachable("the bus does not answer")

    async def pools(self) -> list[Pool]:
        return pools_of((await call_bus(self.bus, PoolLedger(self.bus, self.project).read))[0])

    async def audit_trail(self, query: AuditQuery) -> AuditPage:
        return await call_bus(self.bus, lambda: audit_trail.read(self.bus, self.project, query))

    async def create_token(self, new: NewToken) -> CreatedToken:
        with translating_errors(self.bus):
            return await Access(self.bus).create_token(self.project, new, self._sender(""))

    async def tokens(self) -> list[ApiToken]:
        return await call_bus(self.bus, lambda: Access(self.bus).tokens(self.project))

    async def revoke_token(self, name: str) -> None:
        with translating_errors(self.bus):
            await Access(self.bus).revoke_token(self.project, name, self._sender(""))

    async def sign_out(self, name: str) -> None:
        with translating_errors(self.bus):
            await Access(self.bus).forget(name)

    def _sender(self, claimed: str) -> str:
        """Who is recorded as having done something. By default it is the user of this process."""
        try:
            return claimed or getpass.getuser()
        except (KeyError, OSError):  # A container's user need not have a name.
            return f"user {os.getuid()}"


def _data_of(reply: Msg) -> bytes:
    if reply.headers and ERROR_HEADER in reply.headers:
        raise Refused(reply.headers[ERROR_HEADER], reply.data.decode())
    return reply.data

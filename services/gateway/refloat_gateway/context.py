"""What every route needs: the settings, the caller, and a transport and a reader for their project.

A route gets the `Context` by declaring a parameter of the type `Ctx`. There is none until the
caller's role has been checked.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Final, TypeAlias

from fastapi import Depends, Request
from nats.errors import NoRespondersError

from refloat.bus.catalog_copy import CatalogCopy
from refloat.bus.connection import Bus
from refloat.bus.discovery import not_running_message
from refloat.client import local_files
from refloat.client.bus_reader import BusReader
from refloat.client.bus_transport import CHECK_TIMEOUT
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.config.identities import Identity
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.plan.model import BackendName
from refloat.protocol.commands import build_command
from refloat.protocol.events import Message, RunSubmitted
from refloat.protocol.internal import Compilation, CompileRequest
from refloat.protocol.pipelines import PipelineRequest
from refloat.runs.models import Run
from refloat_gateway.acting import CallersTransport
from refloat_gateway.last_lines import LastLines

RunAttempts: TypeAlias = Callable[[str, BackendName], Awaitable[None]]
HasExecutor: TypeAlias = Callable[[str, BackendName], bool]

_COMPILE_TIMEOUT: Final = 5


@dataclass
class Shared:
    """What all requests share."""

    settings: Settings
    config: OperatorFile
    bus: Bus
    reader: BusReader
    catalog: CatalogCopy
    run_attempts: RunAttempts | None = None
    """Makes this process run a run's attempts. Only `refloat ui` sets it.

    In embedded mode an executor takes only the runs that it is told to, so a run that is started or
    resumed from the dashboard would otherwise have none.
    """
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the gateway begins to shut down. It ends the event streams."""
    may_fire: Callable[[], bool] = lambda: True
    """Whether a triggers service that answers also fires. That of `refloat ui` does not."""
    has_executor: HasExecutor | None = None
    """Whether some command runs a run's attempts. Only `refloat ui` sets it."""
    last_lines: LastLines = field(default_factory=LastLines)

    def context_for(self, caller: Identity, project: str) -> "Context":
        reader = self.reader.within(project, is_confined=True)
        transport = CallersTransport(self.bus, self.settings, reader, self.config.current, caller)
        return Context(**vars(replace(self, reader=reader)), caller=caller, transport=transport)


@dataclass(kw_only=True)
class Context(Shared):
    """Its reader and its transport see only the project of the request."""

    caller: Identity
    transport: CallersTransport

    @property
    def project(self) -> str:
        return self.transport.project

    async def check_local_files(self, run_id: str, *, with_uploads: bool = False) -> None:
        """Raise Refused if the run came from this machine, and its files there have changed.

        A submission says which files those are. So only the machine's owner may have them read.
        """
        if self.caller.is_trusted:
            submission = local_files.own(await self.reader.submission(run_id), self.settings.home)
            await asyncio.to_thread(local_files.check_code, run_id, submission)
            if with_uploads:
                await asyncio.to_thread(local_files.check_uploads, run_id, submission.local, set())

    async def change_pipeline(self, verb: str, name: str) -> None:
        await self.transport.change(verb, PipelineRequest(name=name))

    async def prepare_resume(self, run_id: str) -> None:
        """Call this before sending a resume, which an executor may have to check or dry-run.

        It does nothing for a run that is under way. A run that has ended has no attempts to start,
        so this is harmless even if the resume is refused or is only a forecast.
        """
        run = await self.reader.summary(run_id)
        if self.run_attempts and run.finished:
            await self.run_attempts(run_id, run.backend)

    async def after_command(self, run_id: str) -> None:
        """Call this once a command is accepted, so that the work it causes has an executor."""
        if self.run_attempts and not (run := await self.reader.summary(run_id)).finished:
            await self.run_attempts(run_id, run.backend)

    async def wait_until_compiled(self, run_id: str) -> Run:
        """Return a new run once it has started or been rejected, or after a few seconds."""
        await self.after_command(run_id)
        with suppress(TimeoutError):
            following = self.reader.follow(run_id)
            async with asyncio.timeout(_COMPILE_TIMEOUT), aclosing(following):
                async for event in following:
                    if event and event.type == "RunStarted":
                        break
        return await self.reader.whole(run_id)

    async def check(
        self, fields: dict[str, Json], *, cluster: bool = False, deploying: bool = False
    ) -> Compilation:
        """Have a submission with these fields compiled, without creating a run.

        With `cluster`, the problems include what Kubernetes is certain to refuse. With `deploying`,
        a required parameter may be left for each run to give.
        """
        submission = await asyncio.to_thread(build_command, RunSubmitted, run_id="check", **fields)
        submission.project = self.project
        if submission.pipeline:
            await self.transport.catalog.fill(submission)
        topology = self.bus.topology
        async with self.bus.blobs.for_check() as check_id:
            request = CompileRequest(run_id=check_id, submission=submission, deploying=deploying)
            compiled = await self._request(topology.check_requests, request, "compiler")
            if compiled.plan and cluster:
                # An executor makes the dry run, and the retry service judges its refusals.
                tried = await self._request(
                    topology.dry_run_requests, compiled, "executor.kubernetes"
                )
                judged = await self._request(topology.refusal_requests, tried, "retry")
                compiled.problems = judged.problems
        return compiled

    async def _request(self, subject: str, message: Message, role: str) -> Compilation:
        """Send a request to the service `role`. Raises Refused if no replica is running."""
        bus = self.bus
        try:
            reply = await bus.nc.request(subject, await bus.encode(message), CHECK_TIMEOUT)
        except NoRespondersError:
            raise Refused("absent", not_running_message(role)) from None
        return Compilation.model_validate(await bus.decode(reply.data))


async def _context(request: Request) -> Context:
    context: Context = request.state.context
    return context


Ctx: TypeAlias = Annotated[Context, Depends(_context)]

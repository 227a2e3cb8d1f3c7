"""What the routes work with."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Annotated, Final, TypeAlias

from fastapi import Depends, Request
from nats.errors import NoRespondersError

from refloat.bus.connection import Bus
from refloat.bus.discovery import not_running_message
from refloat.client.asynchronous import Client
from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.plan.model import Backend
from refloat.protocol.events import Message, RunSubmitted
from refloat.protocol.internal import Compilation, CompileRequest
from refloat_gateway.run_cache import RunCache
from refloat_gateway.run_details import RunDetails

OwnRun: TypeAlias = Callable[[str, Backend], Awaitable[None]]

_COMPILE_TIMEOUT: Final = 5
_CHECK_TIMEOUT: Final = 45


@dataclass
class Context:
    settings: Settings
    bus: Bus
    client: Client
    run_cache: RunCache
    own_run: OwnRun | None = None
    """In embedded mode, told of each run that someone has asked to go on."""
    closing: asyncio.Event = field(default_factory=asyncio.Event)

    async def ready_for(self, run_id: str) -> None:
        """A fix may need a dry run. A run that has ended has no work that this could start."""
        run = (await self.run_cache.details(run_id)).run
        if self.own_run and run.finished:
            await self.own_run(run_id, run.backend)

    async def commanded(self, run_id: str) -> RunDetails:
        details = await self.run_cache.details(run_id)
        if self.own_run and not details.run.finished:
            await self.own_run(run_id, details.run.backend)
        return details

    async def compiled(self, run_id: str) -> RunDetails:
        """A new run, once it has started or been rejected, or as it is after a few seconds."""
        await self.commanded(run_id)
        with suppress(TimeoutError):
            following = self.run_cache.follow(run_id)
            async with asyncio.timeout(_COMPILE_TIMEOUT), aclosing(following):
                async for event in following:
                    if event and event.type == "RunStarted":
                        break
        return await self.run_cache.details(run_id)

    async def check(self, submission: RunSubmitted) -> Compilation:
        """What the compiler makes of a submission. Nothing runs."""
        request = CompileRequest(run_id=submission.run_id, submission=submission)
        return await self.ask(self.bus.topology.check_requests, request, "compiler")

    async def ask(self, subject: str, message: Message, role: str) -> Compilation:
        bus = self.bus
        try:
            reply = await bus.nc.request(subject, await bus.encode(message), _CHECK_TIMEOUT)
        except NoRespondersError:
            raise Refused("absent", not_running_message(role)) from None
        return Compilation.model_validate(await bus.decode(reply.data))


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Ctx: TypeAlias = Annotated[Context, Depends(_context)]

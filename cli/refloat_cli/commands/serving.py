"""The commands that run services until they are stopped."""

import asyncio
from contextlib import AsyncExitStack
from typing import Annotated

import structlog
import typer

from refloat.endpoint import endpoint_file, read_endpoint
from refloat.errors import Unreachable
from refloat.settings import Settings
from refloat_cli.invocation import command
from refloat_cli.services import ServiceName, create_service

log = structlog.get_logger()


@command(service=True)
async def up(settings: Settings) -> int:
    """Run everything in the foreground, and go on with interrupted runs."""
    if settings.nats_url is not None:
        return await _serve(list(ServiceName), settings)
    from refloat_cli.embedded.session import EmbeddedSession

    async with AsyncExitStack() as stack:
        session = await EmbeddedSession.open(settings, stack)
        await session.accept_commands()
        await session.stand_by()
        endpoint = read_endpoint(settings.home)
        log.info(
            "ready",
            backend=settings.backend,
            nats=endpoint and f"nats://127.0.0.1:{endpoint.port}",
            token_in=str(endpoint_file(settings.home)),
        )
        await session.drive_all()
    return 0


@command(service=True)
async def serve(settings: Settings, service: Annotated[ServiceName, typer.Argument()]) -> int:
    """Run one service against REFLOAT_NATS_URL."""
    return await _serve([service], settings)


async def _serve(names: list[ServiceName], settings: Settings) -> int:
    async with AsyncExitStack() as stack:
        services = [create_service(name, settings) for name in names]
        if settings.health_port:
            from refloat_cli.health import serving_health

            await stack.enter_async_context(
                serving_health(services, settings.health_host, settings.health_port)
            )
        for service in services:
            await stack.enter_async_context(service)
        log.info("ready", services=",".join(names))
        closings = [asyncio.create_task(service.closed.wait()) for service in services]
        await asyncio.wait(closings, return_when=asyncio.FIRST_COMPLETED)
    raise Unreachable("the NATS server closed the connection for good")

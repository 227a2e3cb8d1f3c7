"""The commands that run services until they are stopped."""

import asyncio
import threading
import webbrowser
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Annotated

import structlog
import typer

from refloat.config.embedded_endpoint import endpoint_file, read_endpoint
from refloat.config.settings import Settings
from refloat.protocol.commands import check_run_id
from refloat_cli.app import command
from refloat_cli.connect import open_session
from refloat_cli.services import ServiceName, create_service

if TYPE_CHECKING:
    from refloat.service.base import Service

log = structlog.get_logger()


@command(service=True)
async def up(settings: Settings) -> int:
    """Run everything in the foreground, and go on with interrupted runs."""
    if settings.nats_url is not None:
        return await _serve(list(ServiceName), settings)
    from refloat_cli.embedded.session import EmbeddedSession

    async with AsyncExitStack() as stack:
        session = await EmbeddedSession.open(settings, stack)
        await session.own_all()
        await session.accept_commands()
        await stack.enter_async_context(create_service(ServiceName.gateway, session.settings))
        endpoint = read_endpoint(settings.home)
        log.info(
            "ready",
            backend=settings.backend,
            nats=endpoint and f"nats://127.0.0.1:{endpoint.port}",
            token_in=str(endpoint_file(settings.home)),
        )
        await session.run_all_attempts()
    return 0


@command()
async def ui(
    settings: Settings,
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run to show.")] = None,
    browser: Annotated[bool, typer.Option(help="Open it, or only print the link.")] = True,
) -> int:
    """Open the dashboard, signed in.

    If no gateway is running for this home, be one until Ctrl-C.
    """
    from refloat_gateway.auth import ticket
    from refloat_gateway.token_file import running_gateway

    def show(url: str, token: str) -> None:
        page = f"runs/{check_run_id(run_id)}" if run_id else "runs"
        link = f"{url}/#/{page}?signin={ticket(token, '/api/v1/token')}"
        print(f"The dashboard, with a sign-in that is good for two minutes:\n{link}", flush=True)
        if browser:
            threading.Thread(target=webbrowser.open, args=[link]).start()

    if found := running_gateway(settings.home):
        show(found.url, found.token)
        return 0
    from refloat_gateway.service import Gateway

    async with open_session(settings) as session:
        await session.accept_commands()
        await session.serve_files(settings.backend)
        async with Gateway(session.settings, session.run_attempts) as gateway:
            show(gateway.url, gateway.token)
            print("Ctrl-C closes it.", flush=True)
            await gateway.closed.wait()
            raise gateway.why_closed()


@command(service=True)
async def serve(settings: Settings, service: Annotated[ServiceName, typer.Argument()]) -> int:
    """Run one service against REFLOAT_NATS_URL."""
    return await _serve([service], settings)


async def _has_started(service: "Service", stack: AsyncExitStack) -> bool:
    from refloat.bus.connection import BUS_ERRORS

    try:
        await stack.enter_async_context(service)
    except BUS_ERRORS as error:
        log.warning("the bus went away while starting", service=service.name, error=repr(error))
        await asyncio.sleep(1)
        return False
    return True


async def _serve(names: list[ServiceName], settings: Settings) -> int:
    async with AsyncExitStack() as stack:
        services = [create_service(name, settings) for name in names]
        if settings.health_port:
            from refloat.service.health import serving_health

            await stack.enter_async_context(
                serving_health(services, settings.health_host, settings.health_port)
            )
        for index, name in enumerate(names):
            while not await _has_started(services[index], stack):
                services[index] = create_service(name, settings)
        log.info("ready", services=",".join(names))
        closings = [asyncio.create_task(service.closed.wait()) for service in services]
        await asyncio.wait(closings, return_when=asyncio.FIRST_COMPLETED)
        raise next(each for each in services if each.closed.is_set()).why_closed()

"""`refloat up`, which runs all the services in one process until it is stopped."""

from contextlib import AsyncExitStack

import structlog

from refloat.config.embedded_endpoint import endpoint_file, read_endpoint
from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.services import ServiceName, create_service, serve_until_closed

log = structlog.get_logger()


@command(service=True)
async def up(settings: Settings) -> int:
    """Run everything in the foreground, and go on with interrupted runs."""
    if settings.nats_url is not None:
        return await serve_until_closed(list(ServiceName), settings)
    from refloat_cli.embedded.session import EmbeddedSession
    from refloat_gateway.service import Gateway

    async with AsyncExitStack() as stack:
        session = await EmbeddedSession.open(settings, stack)
        await session.prepare_to_run_all()
        await session.ensure_control_services()
        gateway = await stack.enter_async_context(Gateway(session.settings))
        # The gateway may have had to take another port, and notifications link to it.
        linked = {"dashboard_url": settings.dashboard_url or gateway.url}
        triggers = create_service(ServiceName.triggers, session.settings.model_copy(update=linked))
        await stack.enter_async_context(triggers)
        endpoint = read_endpoint(settings.home)
        log.info(
            "ready",
            backend=settings.backend,
            nats=endpoint and f"nats://127.0.0.1:{endpoint.port}",
            token_in=str(endpoint_file(settings.home)),
        )
        await session.run_all_attempts()
    return 0

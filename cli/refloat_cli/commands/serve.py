"""`refloat serve`, which runs one service of a deployment."""

from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.services import ServiceName, serve_until_closed


@command(service=True)
async def serve(settings: Settings, service: Annotated[ServiceName, typer.Argument()]) -> int:
    """Run one service against REFLOAT_NATS_URL."""
    return await serve_until_closed([service], settings)

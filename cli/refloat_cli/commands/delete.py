"""`refloat delete`, which removes a run and its files."""

from contextlib import suppress
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session
from refloat_cli.display.text import print_json


@command()
async def delete(
    settings: Settings,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="A run that has ended.")],
    as_json: AsJson = False,
) -> int:
    """Remove a run, with its logs and artifacts."""
    async with open_session(settings) as session:
        backend = settings.backend
        with suppress(Refused):  # The scheduler has the last word on whether it exists.
            backend = (await session.client.get(run_id)).backend
        await session.accept_commands()
        await session.serve_files(backend)  # So that a store which is read-only is noticed first.
        await session.client.delete(run_id)
        await session.clean_up(run_id, backend)
    print_json({"run_id": run_id, "deleted": True}) if as_json else print(f"Deleted {run_id}.")
    return 0

"""`refloat delete`, which removes a run and its files."""

from contextlib import suppress
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.display.text import print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session


@command()
async def delete(
    settings: Settings,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="A run that has ended.")],
    as_json: AsJson = False,
) -> int:
    """Remove a run, with its logs and artifacts."""
    async with open_session(settings) as session:
        backend = settings.backend
        with suppress(Refused):  # If there is no such run, the delete below says so.
            backend = (await session.client.summary(run_id)).backend
        await session.ensure_control_services()
        # The executor starts first, so that a read-only store is noticed before the delete.
        await session.ensure_executor(backend)
        await session.client.delete(run_id)
        await session.wait_for_cleanup(run_id, backend)
    if as_json:
        print_json({"run_id": run_id, "deleted": True})
    else:
        print(f"Deleted {run_id}.")
    return 0

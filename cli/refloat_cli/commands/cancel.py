"""`refloat cancel`, which stops a run."""

from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session
from refloat_cli.display import reports
from refloat_cli.display.text import console, print_json


@command()
async def cancel(
    settings: Settings,
    run_id: RunId,
    force: Annotated[
        bool,
        typer.Option("--force", help="End it at once: do not wait for attempts, or run `finally`."),
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Stop a run, and wait until its attempts have ended."""
    async with open_session(settings) as session:
        await session.ensure_control_services()
        await session.client.cancel(run_id, force=force)
        # A run ends only when an executor has stopped its attempts, and an interrupted run has no
        # executor. Taking it now starts nothing, because the cancel is committed.
        current = await session.client.get(run_id)
        if not current.finished:
            await session.run_attempts(run_id, current.backend)
        ended = await session.client.wait(run_id)
    if as_json:
        print_json(ended)
    else:
        console().print(reports.headline(ended))
    return 0

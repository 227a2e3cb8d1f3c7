"""`refloat pipelines`, which shows the stored pipelines, and the commands that change one."""

from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat.display import pipelines as shown
from refloat.display.text import console, plain, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session
from refloat_cli.stored_pipelines import Name, note_if_nothing_fires, report_change

_TIME = "A date or a time, such as 2026-03-01T02:00. Without a zone it is the schedule's."


@command()
async def pipelines(
    settings: Settings,
    name: Annotated[
        str | None, typer.Argument(help="Show this one's versions and firings.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    """List the stored pipelines, or show one."""
    out = console()
    async with open_session(settings) as session:
        client = session.client
        found = await client.pipelines() if name is None else [await client.pipeline(name)]
        if as_json:
            print_json({"pipelines": found} if name is None else found[0])
        elif not found:
            out.print("There are no stored pipelines yet. Store one with `refloat deploy FILE`.")
        elif name is None:
            out.print(shown.pipeline_table(found), soft_wrap=False)
        else:
            out.print(
                plain(f"{name}@{found[0].version}", "bold"), *shown.triggers(found[0]), sep="\n"
            )
            out.print("", shown.version_table(found[0]), soft_wrap=False)
            if found[0].firings:
                out.print("", shown.firing_table(found[0].firings), soft_wrap=False)
        note_if_nothing_fires(session, found)
    return 0


@command()
async def pause(settings: Settings, name: Name, as_json: AsJson = False) -> int:
    """Stop a stored pipeline's triggers and backfills."""
    async with open_session(settings) as session:
        await session.ensure_catalog_services()
        report_change(session, await session.client.pause(name), f"Paused {name}.", as_json)
    return 0


@command()
async def unpause(settings: Settings, name: Name, as_json: AsJson = False) -> int:
    """Start a paused pipeline's triggers again."""
    async with open_session(settings) as session:
        await session.ensure_catalog_services()
        report_change(session, await session.client.unpause(name), f"Unpaused {name}.", as_json)
    return 0


@command()
async def backfill(
    settings: Settings,
    name: Name,
    start: Annotated[str, typer.Option("--from", help=_TIME)],
    end: Annotated[
        str, typer.Option("--to", help="The last time to run. A date alone is its whole day.")
    ],
    as_json: AsJson = False,
) -> int:
    """Run a stored pipeline for each scheduled time in a span."""
    async with open_session(settings) as session:
        await session.ensure_catalog_services()
        stored = await session.client.backfill(name, start, end)
        report_change(session, stored, f"Backfilling {name}@{stored.version}.", as_json)
    return 0


@command()
async def undeploy(settings: Settings, name: Name, as_json: AsJson = False) -> int:
    """Remove a stored pipeline with all its versions. Its runs stay."""
    async with open_session(settings) as session:
        await session.ensure_catalog_services(settings.backend)
        report_change(session, await session.client.undeploy(name), f"Undeployed {name}.", as_json)
    return 0

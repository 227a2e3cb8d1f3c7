"""`refloat lineage`, which shows what made an output."""

from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat.display.text import console, plain, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session


@command()
async def lineage(
    settings: Settings,
    run_id: RunId,
    node: Annotated[str, typer.Argument(help="A node, or alone one of the run's own outputs.")],
    output: Annotated[str | None, typer.Argument(help="One of the node's outputs.")] = None,
    as_json: AsJson = False,
) -> int:
    """Show the code, the commits, the inputs and the runs that made an output."""
    from refloat.display import results

    async with open_session(settings) as session:
        found = await session.reader.lineage(run_id, node if output else None, output or node)
    if as_json:
        print_json(found)
    else:
        notes = (plain(f"note: {each}", "yellow") for each in found.notes)
        console().print(*results.lineage(found), *notes, sep="\n")
    return 0

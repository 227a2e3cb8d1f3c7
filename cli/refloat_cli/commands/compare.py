"""`refloat compare`, which sets runs side by side."""

from typing import Annotated

import typer

from refloat.config.settings import Settings
from refloat.display.text import console, plain, print_json
from refloat_cli.app import command
from refloat_cli.arguments import AsJson
from refloat_cli.connect import open_session


@command()
async def compare(
    settings: Settings,
    run_ids: Annotated[
        list[str],
        typer.Argument(metavar="RUN RUN…", help="The others are compared with the first."),
    ],
    as_json: AsJson = False,
) -> int:
    """Show what differs between runs, and what that did to their metrics."""
    from refloat.display import results

    async with open_session(settings) as session:
        compared = await session.reader.compare(run_ids)
    if as_json:
        print_json(compared)
        return 0
    out = console()
    out.print(results.comparison_table(compared), soft_wrap=False)
    for line in (
        *results.diffs(compared),
        *(plain(f"note: {n}", "yellow") for n in compared.notes),
    ):
        out.print(line)
    return 0

"""`refloat compare`, which sets runs side by side."""

from contextlib import suppress
from typing import Annotated

import typer

from refloat.common.errors import Refused, Unreachable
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
    from refloat.runs.comparisons import MOST_RUNS

    async with open_session(settings) as session:
        for run_id in run_ids[:MOST_RUNS]:
            # Without an executor the comparison only lacks some diffs, and says so.
            with suppress(Refused, Unreachable):
                await session.ensure_codebase(run_id)
        compared = await session.transport.compare(run_ids)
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

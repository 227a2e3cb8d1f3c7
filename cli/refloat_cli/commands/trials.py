"""`refloat trials`, which shows the trials of a search."""

import sys
from typing import Annotated

import typer

from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.display import reports
from refloat.display.text import console, print_json
from refloat.runs import leaderboards
from refloat_cli.app import command
from refloat_cli.arguments import AsJson, RunId
from refloat_cli.connect import open_session


@command()
async def trials(
    settings: Settings,
    run_id: RunId,
    node: Annotated[str | None, typer.Argument(help="The search, if the run has several.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> int:
    """Show a search's trials, the best first."""
    from refloat.client.reading import read_trials

    if as_csv and as_json:
        raise Refused("invalid", "choose one of --csv and --json")
    async with open_session(settings) as session:
        search, board = await read_trials(session.reader, run_id, node)
    if as_json:
        about = {"run_id": run_id, "node_id": search.id, "objective": search.objective}
        print_json(about | {"trials": board, "pareto": leaderboards.pareto_numbers(search, board)})
    elif as_csv:
        sys.stdout.write(leaderboards.as_csv(board))
    else:
        console().print(reports.trial_table(search, board), soft_wrap=False)
    return 0

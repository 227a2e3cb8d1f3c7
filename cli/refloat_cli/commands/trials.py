"""The command that shows a search's trials."""

import csv
import sys
from typing import Annotated

import typer

from refloat.errors import Refused
from refloat.model import Json
from refloat.problems import suggest
from refloat.results import Node, Run
from refloat.search import Trial
from refloat.settings import Settings
from refloat.values import to_text
from refloat.view import leaderboard
from refloat_cli.display import reports
from refloat_cli.display.text import console, print_json
from refloat_cli.invocation import AsJson, RunId, command
from refloat_cli.session import open_session


@command()
async def trials(
    settings: Settings,
    run_id: RunId,
    node: Annotated[str | None, typer.Argument(help="The search, if the run has several.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> int:
    """Show a search's trials, the best first."""
    if as_csv and as_json:
        raise Refused("invalid", "choose one of --csv and --json")
    async with open_session(settings) as session:
        run = await session.client.get(run_id)
    search = _find_search(run, node)
    board = leaderboard(run, search)
    if as_json:
        print_json(
            {"run_id": run_id, "node_id": search.id, "objective": search.objective, "trials": board}
        )
    elif as_csv:
        _print_csv(board)
    else:
        console().print(reports.trial_table(search, board), soft_wrap=False)
    return 0


def _find_search(run: Run, wanted: str | None) -> Node:
    searches = {node.id: node for node in run.nodes if node.objective}
    if not searches:
        raise Refused("not_found", f"run {run.run_id} has no search, or has not reached it.")
    if wanted is None and len(searches) == 1:
        return next(iter(searches.values()))
    if wanted not in searches:
        raise Refused(
            "not_found", f"name one of its searches. {suggest(wanted or '', searches, 'searches')}"
        )
    return searches[wanted]


def _print_csv(board: list[Trial]) -> None:
    metrics, params = reports.trial_columns(board)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["trial", "state", *(f"metrics.{n}" for n in metrics), *(f"params.{n}" for n in params)]
    )
    for trial in board:
        values = [
            *(trial.metrics.get(n, "") for n in metrics),
            *(trial.params.get(n, "") for n in params),
        ]
        writer.writerow([trial.number, trial.state, *map(_cell, values)])


def _cell(value: Json) -> str:
    """A spreadsheet would take text that begins with one of these for a formula."""
    text = to_text(value)
    return f"'{text}" if isinstance(value, str) and text.startswith(tuple("=+-@\t\r")) else text

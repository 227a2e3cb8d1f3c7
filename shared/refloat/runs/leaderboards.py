"""Ranks the trials of a search and exports them, for the command line and the dashboard."""

import csv
import io
from collections.abc import Sequence

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import suggest
from refloat.common.values import to_text
from refloat.plan.search import Trial
from refloat.runs.models import Node, Run


def leaderboard(run: Run, search: Node) -> list[Trial]:
    """A search's trials, the best first. Trials that succeeded come before all the others."""
    objective = search.objective
    assert objective is not None

    def rank(trial: Trial) -> tuple[bool, bool, list[float], int]:
        losses = objective.losses(trial)
        return trial.state != "succeeded", losses is None, losses or [], trial.number

    return sorted(
        (node.trial for node in run.nodes if node.parent == search.id and node.trial), key=rank
    )


def pareto_numbers(search: Node, board: Sequence[Trial]) -> list[int]:
    """The numbers of the trials on the Pareto front. There is none with one objective."""
    several = search.objective if search.objective and search.objective.further else None
    return [trial.number for trial in several.pareto_front(board)] if several else []


def trial_columns(board: Sequence[Trial]) -> tuple[list[str], list[str]]:
    """The names of the metrics and of the parameters that any of the trials has."""
    metrics = dict.fromkeys(name for trial in board for name in trial.metrics)
    return list(metrics), list(dict.fromkeys(name for trial in board for name in trial.params))


def choose_search(run_id: str, searches: list[str], node_id: str | None) -> str:
    """The id of the search that is meant, which with None is the only one. Raises Refused."""
    if not searches:
        raise Refused("not_found", f"run {run_id} has no search, or has not reached it.")
    if node_id is None and len(searches) == 1:
        return searches[0]
    if node_id is None or node_id not in searches:
        raise Refused(
            "not_found", f"name one of its searches. {suggest(node_id or '', searches, 'searches')}"
        )
    return node_id


def as_csv(board: list[Trial]) -> str:
    metrics, params = trial_columns(board)
    text, parent = io.StringIO(), ["parent"] * any(each.parent is not None for each in board)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        [
            "trial",
            "state",
            *(f"metrics.{n}" for n in metrics),
            *(f"params.{n}" for n in params),
            *parent,
        ]
    )
    for trial in board:
        values = [
            *(trial.metrics.get(n, "") for n in metrics),
            *(trial.params.get(n, "") for n in params),
        ]
        writer.writerow(
            [trial.number, trial.state, *map(_csv_cell, values), *[trial.parent] * len(parent)]
        )
    return text.getvalue()


def _csv_cell(value: Json) -> str:
    """A value as text. A leading `'` keeps a spreadsheet from running text as a formula."""
    text = to_text(value)
    return f"'{text}" if isinstance(value, str) and text.startswith(tuple("=+-@\t\r")) else text

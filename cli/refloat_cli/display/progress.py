"""A run as it happens: a live table on a terminal, and a line for each event elsewhere."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from refloat.common.problems import count
from refloat.protocol import events, internal
from refloat.protocol.events import Event
from refloat.runs.leaderboards import leaderboard
from refloat.runs.models import Node, Run
from refloat.runs.projection import RunProjection, in_tree_order
from refloat_cli.display import reports
from refloat_cli.display.text import between, one_line, plain

_MOST_TELLING_FIRST: Final = ("failed", "running", "waiting", "pending")


@contextmanager
def progress(console: Console, projection: RunProjection) -> Iterator[Callable[[Event], None]]:
    """Gives a function to call after each event has been applied to `run`."""
    run = projection.run
    if not console.is_terminal or console.is_dumb_terminal:

        def print_line(event: Event) -> None:
            if line := describe(projection, event):
                console.print(plain(f"{event.time.astimezone():%H:%M:%S} {line}"))

        yield print_line
        return
    with Live(
        console=console,
        get_renderable=lambda: _fitted(run, console),
        refresh_per_second=8,
        transient=True,
    ):
        yield lambda _: None
    for note in reports.notes(run.notes):
        console.print(note)
    if run.nodes:
        console.print(_board(run, 40).renderables[1], soft_wrap=False)


def describe(projection: RunProjection, event: Event) -> str | None:
    run = projection.run
    match event:
        case events.RunStarted():
            started = f"run {run.run_id} started: {count(len(event.nodes), 'task')}"
            return "\n".join([started, *(note.plain for note in reports.notes(event.notes))])
        case events.Reopening():
            kept = sum(node.state == "succeeded" for node in run.nodes)
            revised = isinstance(event, events.RunResumed) and event.revision
            return f"run {run.run_id} resumed" + (" with changes" if revised else f": {kept} kept")
        case internal.NodeExpanded(objective=None):
            return f"{event.node_id} started: {count(len(event.items), 'item')}"
        case events.NodeStarted():
            again = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            return f"{event.node_id} started{again}"
        case events.FailureJudged(deadline=deadline) if deadline:
            limit = between(event.time, deadline)
            return f"{event.node_id} waiting, for up to {limit}: {one_line(event.message)}"
        case events.FailureJudged(retry_at=retry_at) if retry_at:
            budget = event.budget
            which = f"{event.verdict} retry {budget.spent} of {budget.limit}" if budget else "again"
            failed = projection.node(event.node_id).attempts[-1].finished_at
            wait = between(failed, retry_at)
            return f"{event.node_id}: {one_line(event.message)}; {which} in {wait}"
        case events.NodeFinished(trial=trial, state="succeeded", kept=False) if trial:
            search = projection.node(projection.node(event.node_id).parent or "")
            is_best = leaderboard(run, search)[0].number == trial.number
            return (
                f"{event.node_id} succeeded: "
                f"{reports.describe_trial(trial)}{', the best so far' * is_best}"
            )
        case events.NodeFinished(trial=trial, kept=False) if trial and trial.state == "stopped":
            return f"{event.node_id} {one_line(event.reason)}"
        case events.NodeFinished(kept=True):
            return f"{event.node_id} kept" + (", as failed" if event.state == "failed" else "")
        case events.NodeFinished() if origin := projection.node(event.node_id).cached_from:
            return f"{event.node_id} cached from run {origin}"
        case events.NodeFinished(state="succeeded") if projection.node(event.node_id).attempts:
            last = projection.node(event.node_id).attempts[-1]
            return f"{event.node_id} succeeded in {between(last.started_at, last.finished_at)}"
        case events.NodeFinished():
            reason = f": {one_line(event.reason)}" if event.reason else ""
            return (
                f"{event.node_id} "
                f"{event.state}{' (allowed)' * (event.tolerated and not event.trial)}{reason}"
            )
    return None


def _fitted(run: Run, console: Console) -> Group:
    """Rows may wrap, and what does not fit is cut from the end, where the best so far is."""
    rows, room = console.height - 6, console.height - 1
    while True:
        board, rows = _board(run, rows), min(rows, len(run.nodes))
        height = len(console.render_lines(board, pad=False))
        if height <= room or rows <= 1:
            return board
        rows = rows * room // height


def _rank(node: Node) -> int:
    """A failure that is allowed, as a trial's is, must not push out what is running."""
    if node.state not in _MOST_TELLING_FIRST:
        return len(_MOST_TELLING_FIRST) + 1
    if node.state == "failed" and node.tolerated:
        return len(_MOST_TELLING_FIRST)
    return _MOST_TELLING_FIRST.index(node.state)


def _board(run: Run, rows: int) -> Group:
    nodes = in_tree_order(run.nodes)
    tally = Counter(node.state for node in nodes)
    if len(nodes) > rows:
        nodes = sorted(nodes, key=_rank)[: max(rows, 1)]
    summary = Text(", ".join(f"{number} {state}" for state, number in tally.items()), "dim")
    return Group(
        reports.headline(run), reports.node_table(nodes), summary, *reports.best_so_far(run)
    )

"""Shows a run as it goes on: a live table on a terminal, and a line for each event elsewhere."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from refloat.common.problems import count
from refloat.display import reports
from refloat.display.text import elapsed, one_line, plain
from refloat.protocol import events
from refloat.protocol.events import Event
from refloat.runs.leaderboards import leaderboard
from refloat.runs.models import Node, Run
from refloat.runs.projection import RunProjection, in_tree_order

_STATES_BY_PRIORITY: Final = ("failed", "running", "waiting", "pending")


@contextmanager
def progress(console: Console, projection: RunProjection) -> Iterator[Callable[[Event], None]]:
    """Yields a function to call with each event, after `projection` has applied it.

    On a terminal that function does nothing, because a thread of Rich redraws the table from the
    run.
    """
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
    if run.nodes:  # The live view has been erased, so print its table once more, to stay.
        console.print(_live_view(run, 40).renderables[1], soft_wrap=False)


def describe(projection: RunProjection, event: Event) -> str | None:
    """The line to print for an event, or None if it is not worth one."""
    run = projection.run
    match event:
        case events.RunStarted():
            started = f"run {run.run_id} started: {count(len(event.nodes), 'task')}"
            return "\n".join([started, *(note.plain for note in reports.notes(event.notes))])
        case events.Reopening():
            kept = sum(node.state == "succeeded" for node in run.nodes)
            revised = isinstance(event, events.RunResumed) and event.revision
            return f"run {run.run_id} resumed" + (" with changes" if revised else f": {kept} kept")
        case events.NodeExpanded(objective=None):
            return f"{event.node_id} started: {count(len(event.items), 'item')}"
        case events.GateReached(waits_for="sleep"):
            return f"{event.node_id} sleeps for {elapsed(event.time, event.until)}"
        case events.GateReached():
            node = projection.node(event.node_id)
            how = reports.how_to_answer(run.run_id, node)
            return f"{event.node_id} is {reports.remark(node)}\n  To answer: {how}"
        case events.AttemptEnded(note=note) if note and projection.has_new_note:
            return f"note: {one_line(note)}"
        case events.GateClosed(outcome="approved"):
            return f"{event.node_id} approved by {one_line(event.by)}"
        case events.NodeStarted():
            again = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            return f"{event.node_id} started{again}"
        case events.FailureJudged(deadline=deadline) if deadline:
            limit = elapsed(event.time, deadline)
            return f"{event.node_id} waiting, for up to {limit}: {one_line(event.message)}"
        case events.FailureJudged(retry_at=retry_at) if retry_at:
            budget = event.budget
            which = f"{event.verdict} retry {budget.spent} of {budget.limit}" if budget else "again"
            failed = projection.node(event.node_id).attempts[-1].finished_at
            wait = elapsed(failed, retry_at)
            return f"{event.node_id}: {one_line(event.message)}; {which} in {wait}"
        case events.NodeFinished(trial=trial, state="succeeded", kept=False) if trial:
            search = projection.node(projection.node(event.node_id).parent or "")
            is_best = leaderboard(run, search)[0].number == trial.number
            best = ", the best so far" if is_best else ""
            return f"{event.node_id} succeeded: {reports.describe_trial(trial)}{best}"
        case events.NodeFinished(trial=trial, kept=False) if trial and trial.state == "stopped":
            return f"{event.node_id} {one_line(event.reason)}"
        case events.NodeFinished(kept=True):
            return f"{event.node_id} kept" + (", as failed" if event.state == "failed" else "")
        case events.NodeFinished() if origin := projection.node(event.node_id).cached_from:
            return f"{event.node_id} cached from run {origin}"
        case events.NodeFinished(state="succeeded") if projection.node(event.node_id).attempts:
            last = projection.node(event.node_id).attempts[-1]
            took = elapsed(last.started_at, last.finished_at)
            return f"{event.node_id} succeeded" + (f" in {took}" if took else "")
        case events.NodeFinished():
            reason = f": {one_line(event.reason)}" if event.reason else ""
            allowed = " (allowed)" if event.tolerated and not event.trial else ""
            return f"{event.node_id} {event.state}{allowed}{reason}"
    return None


def _fitted(run: Run, console: Console) -> Group:
    """The live view, with as many rows as fit on the screen.

    Rows may wrap, so the view is rendered to measure it. Rich would cut a view that is too tall at
    its end, which is where the best trial so far is shown.
    """
    rows = console.height - 6
    max_height = console.height - 1
    while True:
        view = _live_view(run, rows)
        rows = min(rows, len(run.nodes))
        height = len(console.render_lines(view, pad=False))
        if height <= max_height or rows <= 1:
            return view
        rows = rows * max_height // height


def _priority(node: Node) -> int:
    """Which nodes get a row when not all fit. The lowest number comes first.

    A failure that is allowed, such as a trial's, must not push out the nodes that are running.
    """
    if node.state not in _STATES_BY_PRIORITY:
        return len(_STATES_BY_PRIORITY) + 1
    if node.state == "failed" and node.tolerated:
        return len(_STATES_BY_PRIORITY)
    return _STATES_BY_PRIORITY.index(node.state)


def _live_view(run: Run, rows: int) -> Group:
    nodes = in_tree_order(run.nodes)
    tally = Counter(node.state for node in nodes)
    if len(nodes) > rows:
        nodes = sorted(nodes, key=_priority)[: max(rows, 1)]
    summary = Text(", ".join(f"{number} {state}" for state, number in tally.items()), "dim")
    asking = [node for node in nodes if node.waits_for == "approval"][:1]
    answers = [plain(f"To answer: {reports.how_to_answer(run.run_id, n)}", "green") for n in asking]
    return Group(
        reports.headline(run),
        reports.node_table(nodes),
        summary,
        *reports.best_so_far(run),
        *answers,
    )

"""Formats runs, failures and problems as lines and tables for people. It prints nothing itself.

Text that comes from a pipeline or a task goes through `plain`, so it cannot control the terminal.
"""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from rich.table import Table
from rich.text import Text

from refloat.common.model import Json, utc_now
from refloat.common.problems import Problem, count
from refloat.common.values import is_artifact, shown
from refloat.display.text import elapsed, new_table, one_line, plain, state
from refloat.expressions.python_values import is_pickle
from refloat.plan.search import Trial
from refloat.protocol.events import Forecast
from refloat.protocol.node_ids import item_id
from refloat.runs.leaderboards import leaderboard, pareto_numbers, trial_columns
from refloat.runs.models import Attempt, ListedRun, Node, Run, RunSummary

_WHOSE_FAULT: Final = {
    "fatal": "it cannot work as it is, so it was not retried",
    "user": "the task's own failure",
    "system": "the platform's fault",
}
_TAIL_LINES: Final = 12


def problems(
    source: str, found: Sequence[Problem], outcome: str = "Nothing was run"
) -> Iterator[Text]:
    """Each problem as `file:line: path: message` with its fix. `source` is the main file."""
    for problem in found:
        file = str(Path(source).parent / problem.file) if problem.file else source
        place = file if problem.line is None else f"{file}:{problem.line}"
        path = f" {problem.path}:" if problem.path else ""
        yield plain(f"{place}:{path} ", "bold") + plain(problem.message)
        if problem.fix:
            yield plain(f"    {problem.fix}", "green")
    yield plain(f"{count(len(found), 'problem')}. {outcome}.", "red")


def notes(found: Sequence[Problem]) -> Iterator[Text]:
    for note in found:
        yield plain(f"note: {note.message}", "yellow")


def forecast_table(forecast: Sequence[Forecast]) -> Table:
    table = new_table("NODE", "ACTION", "")
    for each in forecast:
        style = {"run": "cyan", "undecided": "yellow"}.get(each.action, "dim")
        size = "an unknown number of tasks" if each.tasks is None else count(each.tasks, "task")
        inside = "" if each.tasks == 1 else f" (it has {size})"
        table.add_row(plain(each.node_id), plain(each.action, style), plain(each.reason + inside))
    return table


def headline(run: RunSummary) -> Text:
    """One line with a run's id, its state and its duration."""
    took = elapsed(run.started_at, run.finished_at)
    if run.state == "succeeded":
        preposition = "in"
    elif run.finished:
        preposition = "after"
    else:
        preposition = "for"
    cause = (
        f", triggered by {run.trigger.kind} {run.trigger.source}".rstrip() if run.trigger else ""
    )
    version = run.pipeline or (run.revised_from and f"revised from {run.revised_from}")
    origin = f" ({version}{one_line(cause)})" if version else ""
    epoch = f", retried {count(run.epoch - 1, 'time')}" if run.epoch > 1 else ""
    return (
        plain(f"Run {run.run_id} ", "bold")
        + state(run.state)
        + plain(f" {preposition} {took}{epoch}{origin}")
    )


def outputs(run: Run) -> Iterator[Text]:
    """A run's outputs. A search's list of trials is long, so only its length is shown."""
    yield from best_so_far(run)
    for name, value in run.outputs.items():
        if any(node.objective and value == node.outputs.get("trials") for node in run.nodes):
            value = f"{len(value)}, which `refloat trials {run.run_id}` shows"
        yield plain(f"  {name}: {_output_value(value)}")


def node_table(nodes: Sequence[Node]) -> Table:
    table = new_table("NODE", "STATE", "ATTEMPTS", "TIME", "")
    table.columns[-1].overflow = "ellipsis"
    for node in nodes:
        last = node.attempts[-1] if node.attempts else None
        took = elapsed(last.started_at, last.finished_at) if last else ""
        attempts = str(len(node.attempts) or "")
        named = "stopped" if node.trial and node.trial.state == "stopped" else node.state
        table.add_row(plain(node.id), state(named), attempts, took, plain(remark(node)))
    return table


def run_table(runs: Sequence[ListedRun], *, with_submitters: bool, column: str) -> Table:
    """If the runs are sorted by a parameter or a metric, `column` names it, and it is shown."""
    group, _, key = column.removeprefix("-").partition(".")
    has_column = group in ("params", "metrics")
    has_labels = any(run.labels for run in runs)
    table = new_table(
        "RUN",
        "NAME",
        "STATE",
        "STARTED",
        "TIME",
        *["BY"] * with_submitters,
        *["LABELS"] * has_labels,
    )
    if has_column:
        table.add_column(plain(key), overflow="fold")
    for run in runs:
        started = f"{run.started_at.astimezone():%Y-%m-%d %H:%M:%S}" if run.started_at else ""
        took = elapsed(run.started_at, run.finished_at)
        labels = plain(one_line(", ".join(f"{k}={v}" for k, v in run.labels.items()), 60))
        name = plain(run.pipeline or one_line(run.pipeline_name, 40))
        shown_state = state(run.state) + plain(", needs approval" * bool(run.approvals), "yellow")
        shown_state += plain(", being cancelled" * run.cancelling, "yellow")
        table.add_row(
            run.run_id,
            name,
            shown_state,
            started,
            took,
            *[plain(one_line(run.submitted_by, 40))] * with_submitters,
            *[labels] * has_labels,
            *([plain(short_value(getattr(run, group).get(key, "")))] if has_column else []),
        )
    return table


def trial_table(search: Node, board: Sequence[Trial]) -> Table:
    metrics, params = trial_columns(board)
    front = set(pareto_numbers(search, board))
    has_parents = any(trial.parent is not None for trial in board)
    table = new_table("TRIAL", "STATE", *["PARETO"] * bool(front), *["PARENT"] * has_parents)
    for name in (*metrics, *params):
        table.add_column(plain(name), overflow="fold")
    for trial in board:
        values = [
            *["yes" if trial.number in front else ""] * bool(front),
            *["" if trial.parent is None else trial.parent] * has_parents,
            *(trial.metrics.get(n, "") for n in metrics),
            *(trial.params.get(n, "") for n in params),
        ]
        table.add_row(
            plain(item_id(search.id, trial.number)),
            state(trial.state),
            *(plain(short_value(v)) for v in values),
        )
    return table


def describe_trial(trial: Trial) -> str:
    metrics, params = (
        ", ".join(f"{n}={short_value(v)}" for n, v in each.items())
        for each in (trial.metrics, trial.params)
    )
    return f"{metrics} with {params}" if metrics else params


def best_so_far(run: Run) -> Iterator[Text]:
    for search in (node for node in run.nodes if node.objective):
        for best in leaderboard(run, search)[:1]:
            if best.state == "succeeded":
                yield plain(
                    f"Best: {search.id}[{best.number}], {describe_trial(best)}", "bold green"
                )


def short_value(value: Json) -> str:
    return f"{value:.6g}" if isinstance(value, float) else one_line(shown(value), 60)


def remark(node: Node) -> str:
    """The last column of a node's row: why it waits or ended as it did, or what it produced."""
    if node.waits_for == "sleep":
        return f"sleeping for another {elapsed(utc_now(), node.until)}"
    if node.waits_for == "approval" and node.until:
        return f"{one_line(node.reason)} ({elapsed(utc_now(), node.until)} left)"
    if node.state == "waiting" and node.until:
        what = "next attempt" if node.attempts[-1].finished_at else "gives up"
        return f"{what} in {elapsed(utc_now(), node.until)}: {one_line(node.reason)}"
    produced = ", ".join(
        f"{name}={_output_value(value, 40)}" for name, value in node.outputs.items()
    )
    if node.trial or node.objective:
        produced = describe_trial(node.trial) if node.trial else ""
    marks = [f"cached from run {node.cached_from}"] if node.cached_from else []
    if node.kept:
        marks.append("kept")
    if node.tolerated and not node.trial:
        marks.append("allowed")
    if node.items is not None:
        marks.append(count(node.items, "trial" if node.objective else "item"))
    return one_line("; ".join(filter(None, [*marks, node.reason or produced])))


def failure(node: Node, attempt: Attempt, run_id: str) -> Iterator[Text]:
    """Why an attempt failed, in a few lines: the verdict, the evidence, the log and the fix."""
    if (judged := attempt.failure) is None:
        return
    yield plain(f"{node.id} failed on attempt {attempt.number}: ", "bold red") + plain(
        judged.message
    )
    yield _row("Verdict", f"{judged.verdict}: {_WHOSE_FAULT[judged.verdict]} (rule {judged.rule})")
    if not (
        attempt.facts and (attempt.facts.traceback or attempt.facts.reason == "InvalidPipeline")
    ):
        yield _row("Evidence", attempt.evidence)
    if budget := attempt.budget:
        field = "retry.limit" if judged.verdict == "user" else "retry.system_limit"
        yield _row("Retries", f"{budget.spent} of {budget.limit} used ({field})")
    tail = attempt.facts.log_tail if attempt.facts else ""
    if frames := attempt.facts.traceback if attempt.facts else "":
        # The log ends with the whole traceback, of which only the user's own frames are shown.
        tail = (
            tail.partition("Traceback (most recent call last):")[0] if "Traceback (" in tail else ""
        )
    for index, line in enumerate(tail.splitlines()[-_TAIL_LINES:]):
        yield _row("" if index else "Log", line[:300], "dim")
    for index, line in enumerate(frames.splitlines()):
        yield _row("" if index else "Raised", line)
    if attempt.outputs:
        command = f"refloat download {run_id} {shlex.quote(node.id)} OUTPUT"
        yield _row("Wrote", f"{one_line(', '.join(attempt.outputs), 200)} ({command})")
    place = f"debug {run_id} {shlex.quote(node.id)}"
    yield _row("To do", judged.advice.replace("debug RUN NODE", place), "green")


def how_to_answer(run_id: str, node: Node) -> str:
    asked = node.approval.inputs.items() if node.approval else ()
    values = "".join(
        f" -p {shlex.quote(name)}=<{each.type}>" for name, each in asked if each.required
    )
    about = f"{run_id} {shlex.quote(node.id)}"
    named = " or ".join(node.approval.approvers) if node.approval else ""
    return (
        f"`refloat approve {about}{values}`, or `refloat reject {about}`{named and f', as {named}'}"
    )


def waiting(node: Node, run_id: str) -> Iterator[Text]:
    lead = f"{node.id} is " if node.waits_for else f"{node.id} is waiting; "
    yield plain(lead, "bold yellow") + plain(remark(node))
    if node.waits_for == "approval" and node.approval:
        for name, each in node.approval.inputs.items():
            choices = f"one of {shown(each.choices)}" if each.choices else each.type
            default = "" if each.required else f", by default {shown(each.default)}"
            yield _row("Asks for", one_line(f"{name}: {choices}{default}. {each.description}"))
        yield _row("To do", how_to_answer(run_id, node), "green")
    if node.wait:
        yield _row("Verdict", f"wait: it spends no retry (rule {node.wait.rule})")
        yield _row("To do", node.wait.advice, "green")


def stall(message: str, fix: str, *, ok: bool) -> Iterator[Text]:
    """Something that holds up a run. It is `ok` if the wait will end by itself."""
    label = plain("Waiting: ", "bold yellow") if ok else plain("Stuck: ", "bold red")
    yield label + plain(message)
    if fix:
        yield _row("To do", fix, "green")


def _row(label: str, text: str, style: str = "") -> Text:
    return plain(f"  {label:<10}", "bold") + plain(text, style)


def _output_value(value: Json, limit: int = 300) -> str:
    """A value on one line. An artifact's URI is shown only with the full `limit`."""
    if is_artifact(value) and not is_pickle(value):
        return value["uri"] if value["uri"] and limit >= 300 else "<path>"
    if (
        isinstance(value, list)
        and value
        and all(is_artifact(e) and not is_pickle(e) for e in value)
    ):
        return f"<{count(len(value), 'path')}>"
    return one_line(shown(value), limit)

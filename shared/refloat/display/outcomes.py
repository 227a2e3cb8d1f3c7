"""Explains why a run did not succeed, or what holds it up."""

from typing import Final, Protocol

from rich.console import Console

from refloat.common.problems import Problem, count
from refloat.display import reports
from refloat.display.text import plain
from refloat.protocol.events import Cause
from refloat.runs.models import UNFINISHED, Node, Run, RunStateName

_FAILURES_SHOWN: Final = 3


class Explained(Protocol):
    """A reader's explanation, which has only some of a run's nodes and counts the rest."""

    run_id: str
    state: RunStateName
    cause: Cause | None
    problems: list[Problem]
    nodes: list[Node]
    counts: dict[str, int]
    failures: int


def explain(run: Run | Explained, source: str, out: Console, resume: str = "") -> None:
    """Print why a run did not succeed, or what holds it up. `resume` replaces the usual command."""
    if run.problems:
        out.print(*reports.problems(source, run.problems), sep="\n")
    cause_id = run.cause and run.cause.node_id
    failed = [
        n
        for n in run.nodes
        if n.state == "failed" and n.attempts and (not n.tolerated or n.id == cause_id)
    ]
    # The failure that ended the run comes first.
    failed.sort(key=lambda node: not run.cause or node.id != run.cause.node_id)
    for node in (n for n in run.nodes if n.objective and n.state == "failed"):
        out.print(plain(f"{node.id}: {node.reason}"))
    for node in failed[:_FAILURES_SHOWN]:
        out.print()
        out.print(*reports.failure(node, node.attempts[-1], run.run_id), sep="\n")
    # An explanation lists only the first of very many nodes, and counts the rest.
    waiting = [node for node in run.nodes if node.state == "waiting"]
    more_failed, more_waiting = len(failed) - _FAILURES_SHOWN, 0
    if not isinstance(run, Run):
        more_failed += run.failures - sum(not node.tolerated for node in failed)
        more_waiting = run.counts.get("waiting", 0) - len(waiting)
    if more_failed > 0:
        out.print(plain(f"\n{count(more_failed, 'more node')} failed: `refloat get {run.run_id}`"))
    if run.cause and cause_id not in [node.id for node in failed]:
        place = f"{cause_id}: " if run.cause.rule.startswith("approval-") else ""
        out.print(plain(f"{place}{run.cause.message}\n    {run.cause.advice}"))
    for node in waiting:
        out.print(*reports.waiting(node, run.run_id), sep="\n")
    if more_waiting:
        out.print(plain(f"\n{count(more_waiting, 'more node')} waiting."))
    if run.state in ("failed", "cancelled"):
        resume = resume or f"refloat retry {run.run_id}"
        out.print(plain(f"\nTo resume, keeping what succeeded: {resume}"))


def services_needed(run: Run) -> list[str]:
    """The services that the run may be waiting for."""
    unfinished = [node for node in run.nodes if node.state in UNFINISHED]
    needs = {
        "scheduler": True,
        "compiler": run.state == "pending",
        f"executor.{run.backend}": run.state != "pending" or run.backend == "kubernetes",
        "retry": any(
            n.state == "waiting" or (n.attempts and n.attempts[-1].facts) for n in unfinished
        ),
        "tuner": any(node.objective for node in unfinished),
    }
    return [role for role, needed in needs.items() if needed]

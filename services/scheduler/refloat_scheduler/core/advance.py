"""The next event that a run's state calls for, with no input."""

from datetime import datetime
from typing import Final

from refloat import events, messages
from refloat.events import Cause, Event, Facts
from refloat.identity import Identifier
from refloat.problems import Invalid
from refloat.terms import ABSENT, evaluate, evaluate_all
from refloat_scheduler.core.state import Frame, NodeState, RunState

WINDOW: Final = 128
"""The most attempts that one run may have scheduled but not started, so it buries no other."""


def advance(run: RunState, now: datetime) -> Event | None:
    if run.submission is None or run.summary.finished:
        return None
    if run.root is None:
        if run.cancelling:
            return events.RunCancelled()
        if run.plan is None:
            return None
        nodes = list(run.plan.graphs[run.plan.entry].nodes)
        return events.RunStarted(name=run.plan.name, params=run.params, nodes=nodes)
    for node in run.ending.values():
        assert node.outcome is not None
        return events.NodeFinished(
            node_id=node.id,
            attempt=node.attempt.number,
            state=node.outcome,
            outputs=node.outputs,
            reason=node.reason,
        )
    for node in run.to_stop.values():
        number = node.attempt.number
        return messages.NodeStopRequested(node_id=node.id, attempt=number, cause="cancel")
    if run.ready and len(run.unstarted) < WINDOW:
        return _schedule(next(iter(run.ready.values())), now)
    if run.root.unfinished:
        return None
    end = _end(run, run.root)
    for node in run.with_leftovers.values():
        assert node.leftover is not None
        # Data is kept for as long as the run could be resumed.
        due = not node.leftover.holds_data or isinstance(end, events.RunSucceeded)
        if due and node.id not in run.removing:
            number = node.attempt.number
            return messages.RemovalRequested(
                node_id=node.id, attempt=number, leftover=node.leftover
            )
    return None if run.removing else end


def _schedule(node: NodeState, now: datetime) -> Event:
    number = node.attempt.number + 1
    try:
        inputs = evaluate_all(node.spec.inputs, node.frame.scope)
    except Invalid as error:
        facts = Facts(stage="prepare", reason="InvalidInput", message=error.message, fix=error.fix)
        return events.NodeFailed(node_id=node.id, attempt=number, finished_at=now, facts=facts)
    return messages.NodeScheduled(
        node_id=node.id,
        attempt=number,
        inputs=inputs,
        identity=Identifier(node.spec.body).identify(inputs),
    )


def _end(run: RunState, root: Frame) -> Event:
    if run.cancelling:
        return events.RunCancelled()
    if run.cause is not None:
        return events.RunFailed(cause=run.cause)
    outputs = {}
    for name, term in root.graph.outputs.items():
        try:
            value = evaluate(term, root.scope)
        except Invalid as error:
            message = f"outputs.{name}: {error.message}"
            advice = error.fix or "Correct the expression."
            cause = Cause(verdict="fatal", rule="invalid-input", message=message, advice=advice)
            return events.RunFailed(cause=cause)
        outputs[name] = None if value is ABSENT else value
    return events.RunSucceeded(outputs=outputs)

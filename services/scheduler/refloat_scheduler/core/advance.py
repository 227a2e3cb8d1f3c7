"""The next event that a run's state calls for, with no input."""

from datetime import datetime
from typing import Final

from refloat import events, limits, messages
from refloat.events import Cause, Event, Facts, NodeOutcome
from refloat.functions import flatten
from refloat.model import Json
from refloat.plan import Call, Loop
from refloat.problems import Invalid, quote
from refloat.terms import ABSENT, evaluate, evaluate_all
from refloat_scheduler.core.scopes import scope_of
from refloat_scheduler.core.state import Frame, NodeState, Result, RunState

WINDOW: Final = 128
"""The most attempts that one run may have scheduled but not started, so it buries no other."""


def advance(run: RunState, now: datetime) -> Event | None:
    if run.submission is None or run.summary.finished:
        return None
    if run.root is None:
        if run.halt:
            return events.RunCancelled()
        if run.plan is None:
            return None
        nodes = list(run.plan.graphs[run.plan.entry].nodes)
        return events.RunStarted(
            name=run.plan.name, params=run.params, nodes=nodes, notes=run.plan.notes
        )
    for node in run.to_stop.values():
        number = node.attempt.number
        return messages.NodeStopRequested(node_id=node.id, attempt=number, cause="cancel")
    if run.ending or (run.ready and _has_room(run)):
        node = next(iter((run.ending or run.ready).values()))
        try:
            return _conclude(node) if run.ending else _begin(run, node)
        except Invalid as error:
            facts = Facts(
                stage="prepare", reason="InvalidInput", message=error.message, fix=error.fix
            )
            number = node.attempt.number + 1
            return events.NodeFailed(node_id=node.id, attempt=number, finished_at=now, facts=facts)
    return None if run.root.unfinished else _wind_up(run, run.root)


def kept_result(node: NodeState, identity: str) -> Result | None:
    """The node's earlier result, if it still holds."""
    result = node.history.result
    if result is None or (result.cause and not node.tolerated):
        return None
    holds = result.identity == identity and result.seq > node.floor
    return result if holds or node.history.order == "keep" else None


def _has_room(run: RunState) -> bool:
    most = run.plan.parallelism if run.plan else None
    return run.unbounded or (
        len(run.unstarted) < WINDOW and (not most or len(run.attempting) < most)
    )


def _begin(run: RunState, node: NodeState) -> Event:
    spec, scope, last = node.spec, scope_of(run, node), node.attempt.number
    wanted = True if spec.when is None else evaluate(spec.when, scope)
    if wanted is ABSENT:
        return _finished(node, "skipped", "its condition reads a value that was not produced")
    if not isinstance(wanted, bool):
        raise Invalid(f"the condition gives {quote(wanted)}, not true or false", "Compare it.")
    if not wanted:
        return _finished(node, "skipped", "its condition is false")
    inputs = evaluate_all(spec.inputs, scope)
    for name in spec.inputs if spec.strict else ():
        if name not in inputs:
            return _finished(node, "skipped", f"there is no value for {name}")
    if isinstance(spec.body, Loop):
        return messages.NodeExpanded(node_id=node.id, attempt=last, items=_items(inputs))
    if isinstance(spec.body, Call):
        if node.depth >= limits.DEPTH:
            raise Invalid(
                f"calls are nested {limits.DEPTH} deep", "End the recursion with a condition."
            )
        assert run.plan is not None
        nodes = [f"{node.id}/{name}" for name in run.plan.graphs[spec.body.graph].nodes]
        return messages.NodeEntered(node_id=node.id, attempt=last, inputs=inputs, nodes=nodes)
    identity = run.identifier(spec.body).identify(inputs)
    if result := kept_result(node, identity):
        if result.cause:
            return _finished(node, "failed", result.cause.message, kept=True)
        return _finished(node, "succeeded", outputs=result.outputs, kept=True)
    return messages.NodeScheduled(
        node_id=node.id, attempt=last + 1, inputs=inputs, identity=identity
    )


def _items(inputs: dict[str, Json]) -> list[Json]:
    items = inputs.get("items", [])
    if not isinstance(items, list):
        raise Invalid(f"a loop needs a list, and got {quote(items)}", "For a count, use range().")
    if len(items) > limits.LOOP_ITEMS:
        raise Invalid(f"a loop may have {limits.LOOP_ITEMS:,} items", "Give each item more to do.")
    return items


def _conclude(node: NodeState) -> Event:
    if node.outcome is not None:
        return _finished(node, node.outcome, node.reason, node.outputs)
    frame = node.inner
    assert frame is not None
    if frame.cut_short:
        return _finished(node, "cancelled")
    if cause := frame.cause:
        outputs = _outputs(node, frame) if node.spec.allow_failure else {}
        return _finished(node, "failed", f"{cause.node_id} failed", outputs)
    return _finished(node, "succeeded", outputs=_outputs(node, frame))


def _outputs(node: NodeState, frame: Frame) -> dict[str, Json]:
    if frame.graph:
        return evaluate_all(frame.graph.outputs, frame.scope)
    loop, items = node.spec.body, frame.nodes.values()
    assert isinstance(loop, Loop)
    lists = {n: [item.outputs[n] for item in items if n in item.outputs] for n in loop.outputs}
    return lists | {name: flatten(lists[name]) for name in loop.flatten}


def _finished(
    node: NodeState,
    state: NodeOutcome,
    reason: str = "",
    outputs: dict[str, Json] | None = None,
    *,
    kept: bool = False,
) -> Event:
    return events.NodeFinished(
        node_id=node.id,
        attempt=node.attempt.number,
        state=state,
        outputs=outputs or {},
        reason=reason,
        kept=kept,
        tolerated=state == "failed" and node.tolerated,
    )


def _wind_up(run: RunState, root: Frame) -> Event | None:
    end = _end(run, root)
    for node_id, leftover in run.leftovers.items():
        # Data is kept for as long as the run could be resumed.
        due = not leftover.holds_data or isinstance(end, events.RunSucceeded)
        if due and node_id not in run.removing:
            number = run.nodes[node_id].attempt.number
            return messages.RemovalRequested(node_id=node_id, attempt=number, leftover=leftover)
    return None if run.removing else end


def _end(run: RunState, root: Frame) -> Event:
    if root.cause and run.halt != "cancel":
        return events.RunFailed(cause=root.cause)
    if run.halt or root.cut_short:
        return events.RunCancelled()
    assert root.graph is not None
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

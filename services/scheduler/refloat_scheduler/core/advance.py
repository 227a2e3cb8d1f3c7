"""The next event that a run's state calls for, with no input."""

from datetime import datetime
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.plan.functions import flatten
from refloat.plan.identity import digest
from refloat.plan.model import Call, Loop, Runnable, Search
from refloat.plan.terms import ABSENT, evaluate, evaluate_all
from refloat.protocol import events, internal
from refloat.protocol.events import Cause, Event, Facts, NodeOutcome
from refloat.protocol.node_ids import child_id
from refloat_scheduler.core import searches
from refloat_scheduler.core.frames import space_digest
from refloat_scheduler.core.outdated import makers_of
from refloat_scheduler.core.scopes import scope_of
from refloat_scheduler.core.state import OMITTED, Frame, NodeState, Result, RunState
from refloat_scheduler.core.trials import as_trial, collector_for, missing_objective

WINDOW: Final = 128
"""The most attempts that one run may have scheduled but not started, so it buries no other."""
_NO_ITEM: Final = "the item that was to produce its value failed"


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
        return internal.NodeStopRequested(node_id=node.id, attempt=number, cause="cancel")
    for node in list(run.searches.values()):
        if not run.halts(node) and (event := searches.next_event(node)):
            return event
        del run.searches[node.id]  # Looking again would find the same, so replay need not do this.
    if run.ending or (run.ready and _has_room(run)):
        node = next(iter((run.ending or run.ready).values()))
        try:
            return _conclude(run, node, now) if run.ending else _begin(run, node)
        except Invalid as error:
            facts = Facts(
                stage="prepare", reason="InvalidInput", message=error.message, fix=error.fix
            )
            return _failed(node, facts, now)
    return None if run.root.unfinished else _finish_run(run, run.root)


def kept_result(run: RunState, node: NodeState, identity: str) -> Result | None:
    """The node's earlier result, if it still holds."""
    result = node.history.result
    if result is None or (result.cause and not node.tolerated):
        return None
    if result.stopped and (node.trial is None or node.trial.stopping):
        return None
    holds = result.identity == identity and result.seq > node.min_result_seq
    holds = holds and all(
        maker.history.result and maker.history.ran_at < result.seq
        for maker in makers_of(run, result)
    )
    return result if holds or node.history.order == "keep" else None


def identity_of(run: RunState, node: NodeState, body: Runnable, inputs: dict[str, Json]) -> str:
    identity = run.hasher(body).identify(inputs)
    collector = collector_for(node)
    return (
        f"{identity}-{digest(collector.model_dump(exclude={'live'}))[:8]}"
        if collector
        else identity
    )


def _has_room(run: RunState) -> bool:
    most = run.plan.parallelism if run.plan else None
    return run.unbounded or (
        len(run.unstarted) < WINDOW and (not most or len(run.attempting) < most)
    )


def _begin(run: RunState, node: NodeState) -> Event:
    spec, scope, last = node.spec, scope_of(run, node), node.attempt.number
    loop = node.frame.owner and not node.frame.graph and node.frame.owner.spec.body
    if isinstance(loop, Loop) and loop.skips_null and scope["item"] is None:
        return _finished(node, "skipped", _NO_ITEM)
    if spec.requires is not None and evaluate(spec.requires, scope) is not True:
        return _finished(node, "skipped", OMITTED)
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
        return internal.NodeExpanded(node_id=node.id, attempt=last, items=_items(inputs))
    if isinstance(spec.body, Search):
        study, (space, points) = spec.body.study, node.history.points or ("", [])
        items = points if space == space_digest(study) else []
        return internal.NodeExpanded(
            node_id=node.id, attempt=last, items=items, objective=study.objective
        )
    if isinstance(spec.body, Call):
        if node.depth >= limits.DEPTH:
            raise Invalid(
                f"calls are nested {limits.DEPTH} deep", "End the recursion with a condition."
            )
        assert run.plan is not None
        nodes = [child_id(node.id, name) for name in run.plan.graphs[spec.body.graph].nodes]
        return internal.NodeEntered(node_id=node.id, attempt=last, inputs=inputs, nodes=nodes)
    identity = identity_of(run, node, spec.body, inputs)
    if result := kept_result(run, node, identity):
        if result.stopped and node.trial:
            trial = node.trial
            return internal.TrialStopped(
                node_id=trial.id, attempt=trial.attempt.number, reason="stopped early"
            )
        if result.cause:
            return _finished(node, "failed", result.cause.message, result.outputs, kept=True)
        return _finished(node, "succeeded", outputs=result.outputs, kept=True)
    return internal.NodeScheduled(
        node_id=node.id, attempt=last + 1, inputs=inputs, identity=identity
    )


def _items(inputs: dict[str, Json]) -> list[Json]:
    items = inputs.get("items", [])
    if not isinstance(items, list):
        raise Invalid(f"a loop needs a list, and got {quote(items)}", "For a count, use range().")
    if len(items) > limits.LOOP_ITEMS:
        raise Invalid(f"a loop may have {limits.LOOP_ITEMS:,} items", "Give each item more to do.")
    return items


def _conclude(run: RunState, node: NodeState, now: datetime) -> Event:
    outcome, reason, outputs = node.outcome, node.reason, node.outputs
    if outcome is None:
        frame, call = node.inner, node.spec.body
        assert frame is not None
        cause = node.cause if frame.search else frame.cause
        outcome = "cancelled" if frame.cut_short else "failed" if cause else "succeeded"
        reason = f"{cause.node_id} failed" if cause and outcome == "failed" else ""
        if frame.search and frame.search.end:
            reason, outputs = (
                cause.message if cause else frame.search.end.reason,
                searches.outputs(frame),
            )
        elif outcome == "succeeded" or (outcome == "failed" and _is_read_anyway(node)):
            outputs = _outputs(node, frame)
        again = isinstance(call, Call) and call.repeats and node.user_spent < node.policy.limit
        if (
            again
            and cause
            and outcome == "failed"
            and cause.verdict != "fatal"
            and not run.halts(node)
        ):
            return _failed(node, Facts(stage="run", reason="Error", message=reason), now)
    if (
        node is node.trial
        and outcome == "succeeded"
        and (facts := missing_objective(node, outputs))
    ):
        return _failed(node, facts, now)
    return _finished(
        node,
        outcome,
        node.stop_reason if node.stopping and outcome == "cancelled" else reason,
        outputs,
    )


def _is_read_anyway(node: NodeState) -> bool:
    """Whether others may go on after its failure, with what it did produce."""
    graph = node.frame.graph
    return node.spec.allow_failure or (graph is not None and graph.deciding is not None)


def _failed(node: NodeState, facts: Facts, now: datetime) -> Event:
    """A failure that the scheduler itself finds. It counts as an attempt, and is judged as one."""
    return events.NodeFailed(
        node_id=node.id, attempt=node.attempt.number + 1, finished_at=now, facts=facts
    )


def _outputs(node: NodeState, frame: Frame) -> dict[str, Json]:
    if frame.graph:
        return evaluate_all(frame.graph.outputs, frame.scope)
    loop, items = node.spec.body, frame.nodes.values()
    assert isinstance(loop, Loop)
    gaps = {item.id for item in items if loop.keeps_places and _has_failed_in_part(item)}

    def values(name: str) -> list[Json]:
        if name in loop.flatten:
            return flatten([item.outputs[name] for item in items if name in item.outputs])
        return [item.outputs.get(name) for item in items if name in item.outputs or item.id in gaps]

    return {name: values(name) for name in loop.outputs}


def _has_failed_in_part(item: NodeState) -> bool:
    inside = (item, *(item.inner.walk() if item.inner else ()))
    return item.reason == _NO_ITEM or any(node.outcome == "failed" for node in inside)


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
        trial=as_trial(node, state, outputs or {}) if node is node.trial else None,
    )


def _finish_run(run: RunState, root: Frame) -> Event | None:
    end = _end(run, root)
    for node_id, leftover in run.leftovers.items():
        # Data is kept for as long as the run could be resumed.
        due = not leftover.holds_data or isinstance(end, events.RunSucceeded)
        if due and node_id not in run.removing:
            number = run.nodes[node_id].attempt.number
            return internal.RemovalRequested(node_id=node_id, attempt=number, leftover=leftover)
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

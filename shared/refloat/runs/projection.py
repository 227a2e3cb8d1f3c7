"""Adds up a run's events to the run that users see."""

from collections.abc import Iterable
from datetime import datetime

from refloat.plan.search import Trial
from refloat.protocol import events, internal
from refloat.protocol.events import Event, Failure, NodeEvent
from refloat.protocol.node_ids import ancestors, item_number
from refloat.runs.models import Attempt, Node, NodeStateName, Run, RunSummary


def summarise(run: RunSummary, event: Event) -> None:
    """Bring a summary up to date with the run's next event."""
    run.seq, run.epoch = event.seq, event.epoch
    match event:
        case NodeEvent():
            return
        case events.RunSubmitted():
            run.run_uid, run.started_at = event.run_uid, event.time
            run.backend = event.backend or run.backend
        case events.RunStarted():
            run.name, run.state = event.name, "running"
        case events.RunResumed():
            run.state, run.finished_at = "running" if run.name else "pending", None
        case events.RunSucceeded():
            run.state, run.finished_at = "succeeded", event.time
        case events.RunFailed():
            run.state, run.finished_at = "failed", event.time
        case events.RunCancelled():
            run.state, run.finished_at = "cancelled", event.time
        case events.RunRejected():
            run.state, run.finished_at = "rejected", event.time


def update(run: Run, event: Event) -> None:
    """Bring a run up to date with its next event."""
    summarise(run, event)
    match event:
        case events.RunSubmitted():
            run.params = event.params
        case events.RunStarted():
            run.params, run.notes = event.params, event.notes
            _set_aside(run, run.nodes)
            for node_id in event.nodes:
                _reach(run, node_id)
        case events.Reopening():
            run.cause, run.outputs, run.problems = None, {}, []
            afresh = set(event.nodes)
            _set_aside(run, (n for n in run.nodes if not afresh.isdisjoint(ancestors(n.id))))
            for node in map(run.node, event.nodes):
                _reset(node)
            for node in map(run.node, event.groups):
                node.trial = None
                _move(node, "running")
        case events.RunSucceeded():
            run.outputs = event.outputs
        case events.RunFailed():
            run.cause = event.cause
        case events.RunRejected():
            run.problems = event.problems
        case NodeEvent():
            node = _reach(run, event.node_id)
            _update_node(node, event)
            _update_search(run, node, event)
            for node_id in event.nodes if isinstance(event, internal.NodeEntered) else ():
                _reach(run, node_id)


def arrange(run: Run) -> Run:
    run.nodes = in_order(run.nodes)
    return run


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Each node after its group or loop. A run adds them in the order in which they are reached."""
    children: dict[str | None, list[Node]] = {}
    for node in list(nodes):
        children.setdefault(node.parent, []).append(node)
    pending, ordered = children.get(None, [])[::-1], []
    while pending:
        ordered.append(node := pending.pop())
        inside = children.get(node.id, [])
        if node.items is not None:
            inside.sort(key=lambda item: item_number(item.id))
        pending += reversed(inside)
    return ordered


def _reach(run: Run, node_id: str) -> Node:
    if (node := run._by_id.get(node_id)) is None:
        node = run._set_aside.pop(node_id, None)
        node = node or Node(id=node_id, parent=next(ancestors(node_id), None))
        run.nodes.append(run._by_id.setdefault(node_id, node))
    return node


def _set_aside(run: Run, nodes: Iterable[Node]) -> None:
    for node in nodes:
        _reset(run._set_aside.setdefault(node.id, run._by_id.pop(node.id)))
    run.nodes = list(run._by_id.values())


def _reset(node: Node) -> None:
    if node.state == "succeeded" and node.attempts and not node.cached_from:
        # A retry may replace the result, which can then still be downloaded from its attempt.
        node.attempts[-1].outputs = node.attempts[-1].outputs | node.outputs
    node.outputs, node.items, node.kept, node.tolerated = {}, None, False, False
    node.objective = node.trial = None
    _move(node, "pending")


def _update_node(node: Node, event: NodeEvent) -> None:
    match event:
        case internal.NodeScheduled():
            node.cached_from = None
        case internal.NodeEntered():
            _move(node, "running")
        case internal.NodeExpanded():
            node.items = len(event.items)
            _move(node, "running")
        case events.NodeSucceeded() if event.cached_from:
            node.cached_from = event.cached_from
        case events.NodeWaiting():
            _attempt(node, event)
            node.state, node.reason = "waiting", event.facts.message or event.facts.reason
        case events.NodeStarted():
            attempt = _attempt(node, event)
            attempt.started_at, attempt.executor = event.started_at, event.executor
            _move(node, "running")
        case events.NodeSucceeded():
            attempt = _attempt(node, event)
            attempt.finished_at, attempt.outputs = event.finished_at, event.undeclared
        case events.NodeFailed():
            attempt = _attempt(node, event)
            attempt.finished_at, attempt.facts = event.finished_at, event.facts
            attempt.outputs = event.outputs
        case events.FailureJudged(verdict="wait"):
            node.until, node.wait = event.deadline, Failure(**dict(event))
        case events.FailureJudged():
            attempt = _attempt(node, event)
            attempt.failure, attempt.budget = Failure(**dict(event)), event.budget
            attempt.evidence = event.evidence
            if event.retry_at:
                _move(node, "waiting", event.message, event.retry_at)
        case events.RetryRequested():
            _move(node, "pending")
        case internal.NodeUnblocked() if node.attempts:
            last = node.attempts[-1]
            _move(node, "running" if last.started_at and not last.finished_at else "pending")
        case events.NodeFinished():
            node.outputs, node.kept, node.tolerated = event.outputs, event.kept, event.tolerated
            _move(node, event.state, event.reason)


def _update_search(run: Run, node: Node, event: NodeEvent) -> None:
    if isinstance(event, internal.NodeExpanded) and event.objective:
        node.objective, run._points[node.id] = event.objective, list(event.items)
    elif isinstance(event, internal.TrialsProposed):
        run._points[node.id] += event.points
        node.items = len(run._points[node.id])
    elif isinstance(event, events.NodeFinished) and event.trial:
        node.trial = event.trial
    elif node.trial is None and node.parent and run.node(node.parent).objective:
        number = item_number(node.id)
        node.trial = Trial(number=number, params=run._points[node.parent][number])


def _move(
    node: Node, state: NodeStateName, reason: str = "", until: datetime | None = None
) -> None:
    node.state, node.reason, node.until, node.wait = state, reason, until, None


def _attempt(node: Node, event: NodeEvent) -> Attempt:
    if not node.attempts or node.attempts[-1].number != event.attempt:
        node.attempts.append(Attempt(number=event.attempt))
    return node.attempts[-1]

"""A run as users see it: the sum of its public events."""

from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import Field, PrivateAttr

from refloat import events
from refloat.errors import Refused
from refloat.events import Budget, Cause, Event, Facts, Failure, NodeEvent, NodeOutcome
from refloat.model import Json, Model
from refloat.plan import Backend
from refloat.problems import Problem, quote, suggest

__all__ = ["Attempt", "Failure", "Node", "Run", "RunState", "RunSummary"]

RunState: TypeAlias = Literal["pending", "running", "succeeded", "failed", "cancelled", "rejected"]
NodeState: TypeAlias = Literal["pending", "waiting", "running"] | NodeOutcome


class Attempt(Model):
    """One try at a node. `started_at` is None if its process never started."""

    number: int
    started_at: datetime | None = None
    finished_at: datetime | None = None
    executor: str | None = None
    facts: Facts | None = None
    failure: Failure | None = None
    evidence: str = ""
    budget: Budget | None = None


class Node(Model):
    """A step of a run. `reason` says why it waits or was skipped, and `until` for how long."""

    id: str
    state: NodeState = "pending"
    outputs: dict[str, Json] = Field(default_factory=dict)
    attempts: list[Attempt] = Field(default_factory=list)
    reason: str = ""
    until: datetime | None = None
    wait: Failure | None = None
    """The verdict on what holds up its attempt."""


class RunSummary(Model):
    """A run without its nodes. `seq` is that of the last event it reflects."""

    run_id: str
    run_uid: str = ""
    name: str = ""
    state: RunState = "pending"
    backend: Backend = "process"
    epoch: int = 0
    seq: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def finished(self) -> bool:
        return self.state not in ("pending", "running")


class Run(RunSummary):
    """Everything known about a run."""

    params: dict[str, Json] = Field(default_factory=dict)
    outputs: dict[str, Json] = Field(default_factory=dict)
    cause: Cause | None = None
    problems: list[Problem] = Field(default_factory=list)
    nodes: list[Node] = Field(default_factory=list)
    _by_id: dict[str, Node] = PrivateAttr(default_factory=dict)

    def node(self, node_id: str) -> Node:
        """The node with this id. Raises KeyError if there is none."""
        if len(self._by_id) != len(self.nodes):
            self._by_id = {node.id: node for node in self.nodes}
        return self._by_id[node_id]


def summarise(run: RunSummary, event: Event) -> None:
    """Bring a summary up to date with the run's next event."""
    run.seq, run.epoch = event.seq, event.epoch
    match event:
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
            run.params, run.nodes = event.params, [Node(id=node_id) for node_id in event.nodes]
        case events.RunResumed():
            run.cause = None
            for node in map(run.node, event.nodes):
                _move(node, "pending")
        case events.RunSucceeded():
            run.outputs = event.outputs
        case events.RunFailed():
            run.cause = event.cause
        case events.RunRejected():
            run.problems = event.problems
        case NodeEvent():
            _update_node(run.node(event.node_id), event)


def _update_node(node: Node, event: NodeEvent) -> None:
    match event:
        case events.NodeWaiting():
            _attempt(node, event)
            node.state, node.reason = "waiting", event.facts.message or event.facts.reason
        case events.NodeStarted():
            attempt = _attempt(node, event)
            attempt.started_at, attempt.executor = event.started_at, event.executor
            _move(node, "running")
        case events.NodeSucceeded():
            _attempt(node, event).finished_at = event.finished_at
        case events.NodeFailed():
            attempt = _attempt(node, event)
            attempt.finished_at, attempt.facts = event.finished_at, event.facts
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
        case NodeEvent(type="NodeUnblocked") if node.attempts:
            last = node.attempts[-1]
            _move(node, "running" if last.started_at and not last.finished_at else "pending")
        case events.NodeFinished():
            node.outputs = event.outputs
            _move(node, event.state, event.reason)


def _move(node: Node, state: NodeState, reason: str = "", until: datetime | None = None) -> None:
    node.state, node.reason, node.until, node.wait = state, reason, until, None


def _attempt(node: Node, event: NodeEvent) -> Attempt:
    if not node.attempts or node.attempts[-1].number != event.attempt:
        node.attempts.append(Attempt(number=event.attempt))
    return node.attempts[-1]


def find_node(run: Run, node_id: str) -> Node:
    try:
        return run.node(node_id)
    except KeyError:
        fix = suggest(node_id, [node.id for node in run.nodes], "nodes")
        raise Refused(
            "not_found", f"run {run.run_id} has no node {quote(node_id)}. {fix}"
        ) from None


def find_attempt(run: Run, node_id: str, number: int | None) -> Attempt:
    """The attempt with this number, or the last one."""
    node = find_node(run, node_id)
    for attempt in reversed(node.attempts):
        if number in (None, attempt.number):
            return attempt
    if not node.attempts:
        raise Refused("not_found", f"{node_id} has made no attempt; it is {node.state}.")
    last = node.attempts[-1].number
    raise Refused("not_found", f"{node_id} has no attempt {number}; its last is {last}.")

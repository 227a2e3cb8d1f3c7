"""Builds the `Run` that users see from the events of a run's journal. It does no I/O.

The clients, the command line and the gateway all use `RunProjection`, so they show the same thing.
It only records what the events say. What happens next is decided by the scheduler, which has its
own state.
"""

from collections.abc import Collection, Iterable
from datetime import datetime

from refloat.common.model import Json
from refloat.common.problems import Problem
from refloat.plan.search import Trial
from refloat.protocol import events, internal
from refloat.protocol.events import Event, Failure, Metrics, NodeEvent
from refloat.protocol.node_ids import ancestors, item_number
from refloat.protocol.pools import waiting_for
from refloat.runs.models import UNFINISHED, Approval, Attempt, Node, NodeStateName, Run
from refloat.runs.summaries import summarise


class RunProjection:
    """Keeps `run` up to date. Give it each event of the journal once, in order.

    With `only`, the run has just those nodes. It then needs only their events and those of the run
    itself. A trial's search must be among them.
    """

    def __init__(self, run_id: str, only: Collection[str] | None = None) -> None:
        self.run = Run(run_id=run_id)
        """It is changed in place. Its nodes are in the order in which the run reached them."""
        self._nodes: dict[str, Node] = {}
        """The nodes of `run`, by id."""
        self._hidden_nodes: dict[str, Node] = {}
        """Nodes that the run has not reached again since a resume. They keep their attempts."""
        self._trial_params: dict[str, list[Json]] = {}
        self._trial_parents: dict[str, dict[int, int | None]] = {}
        """For each search, the parameters of its trials, by trial number."""
        self._metrics: dict[str, Metrics] = {}
        """Those of each node's last attempt, if it had any. A resume may keep that result."""
        self._cut_off: list[Node] = []
        """The nodes that were unfinished when the epoch ended."""
        self._is_whole = only is None
        for node_id in only or ():
            self._get_or_add(node_id)

    has_new_note = False
    """Whether the latest note of an attempt was the first of its kind."""

    def apply(self, event: Event) -> None:
        run = self.run
        summarise(run, event)
        match event:
            case events.RunSubmitted():
                run.params = event.params
            case events.RunStarted():
                run.params, run.notes = event.params, event.notes
                # This event also follows a revision, whose pipeline may have other tasks.
                self._hide(run.nodes)
                self._reach(event.nodes)
            case events.Reopening():
                self._reopen(event)
            case events.RunSucceeded():
                run.outputs = event.outputs
            case events.RunFailed():
                run.cause = event.cause
            case events.RunRejected():
                run.problems = event.problems
            case NodeEvent():
                node = self._get_or_add(event.node_id)
                _update_node(node, event)
                self._update_search(node, event)
                self._update_metrics(node, event)
                if isinstance(event, events.AttemptEnded) and event.note:
                    note = Problem(path="", message=event.note)
                    self.has_new_note = note not in run.notes
                    run.notes = run.notes + [note] * self.has_new_note
                if isinstance(event, internal.NodeEntered):
                    self._reach(event.nodes)
                return
        if isinstance(event, events.EPOCH_ENDS):
            self._cut_off = [node for node in run.nodes if node.state in UNFINISHED]
            for node in self._cut_off:
                _cancel(node, event.time)

    def node(self, node_id: str) -> Node:
        """Like `Run.node`, but it takes constant time even while nodes are being added."""
        return self._nodes[node_id]

    def sorted_run(self) -> Run:
        """Sort the nodes of `run` into tree order, and return it."""
        self.run.nodes = in_tree_order(self.run.nodes)
        return self.run

    def _reach(self, node_ids: list[str]) -> None:
        for node_id in node_ids if self._is_whole else ():
            self._get_or_add(node_id)

    def _get_or_add(self, node_id: str) -> Node:
        node = self._nodes.get(node_id)
        if node is None:
            node = self._hidden_nodes.pop(node_id, None)
            node = node or Node(id=node_id, parent=next(ancestors(node_id), None))
            self._nodes[node_id] = node
            self.run.nodes.append(node)
        return node

    def _hide(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if self._is_whole:
                self._hidden_nodes[node.id] = self._nodes.pop(node.id)
            _reset(node)
        self.run.nodes = list(self._nodes.values())

    def _reopen(self, event: events.Reopening) -> None:
        run = self.run
        run.cause, run.outputs, run.problems = None, {}, []
        for node in self._cut_off:  # The resume need not name those that had not begun.
            node.trial = None
            _set_state(node, "pending")
        self._cut_off = []
        # A reopened group or loop may get other children, so the old ones are hidden until then.
        reopened = set(event.nodes)
        self._hide(node for node in run.nodes if not reopened.isdisjoint(ancestors(node.id)))
        for node in filter(None, map(self._nodes.get, event.nodes)):
            _reset(node)
        for node in filter(None, map(self._nodes.get, event.groups)):
            node.trial = None
            _set_state(node, "running")

    def _update_metrics(self, node: Node, event: NodeEvent) -> None:
        if isinstance(event, events.AttemptEnded):
            # An attempt that is cancelled before it starts leaves the earlier result in force.
            has_run = event.started_at or isinstance(event, events.NodeSucceeded)
            if event.metrics or (has_run and node.id in self._metrics):
                self._metrics[node.id] = event.metrics
        elif isinstance(event, events.NodeFinished) and node.id in self._metrics:
            was_stopped = event.trial is not None and event.trial.state == "stopped"
            is_own = event.state == "succeeded" or event.kept or was_stopped
            has_started = node.attempts and node.attempts[-1].started_at
            if is_own or (event.state == "failed" and has_started):
                node.metrics = self._metrics[node.id]

    def _update_search(self, node: Node, event: NodeEvent) -> None:
        """Record a search's proposals, and give each trial's node its `Trial`."""
        if isinstance(event, events.NodeExpanded) and event.objective:
            node.objective = event.objective
            self._trial_params[node.id] = list(event.items)
            self._trial_parents[node.id] = {}
        elif isinstance(event, internal.TrialsProposed):
            first = len(self._trial_params[node.id])
            self._trial_parents[node.id].update(enumerate(event.parents, first))
            self._trial_params[node.id] += event.points
            node.items = len(self._trial_params[node.id])
        elif isinstance(event, events.NodeFinished) and event.trial:
            node.trial = event.trial
        elif node.trial is None and (up := self._nodes.get(node.parent or "")) and up.objective:
            number = item_number(node.id)
            params, parent = (
                self._trial_params[up.id][number],
                self._trial_parents[up.id].get(number),
            )
            node.trial = Trial(number=number, params=params, parent=parent)


def in_tree_order(nodes: Iterable[Node]) -> list[Node]:
    """Order nodes depth first: each group or loop is followed by its children, items by number."""
    children: dict[str | None, list[Node]] = {}
    for node in list(nodes):  # A copy, because the live table calls this from another thread.
        children.setdefault(node.parent, []).append(node)
    ordered = []
    stack = children.get(None, [])[::-1]
    while stack:
        node = stack.pop()
        ordered.append(node)
        inside = children.get(node.id, [])
        if node.items is not None:
            inside.sort(key=lambda item: item_number(item.id))
        stack += reversed(inside)
    return ordered


def _reset(node: Node) -> None:
    """Make a node pending again. Its attempts stay."""
    if node.state == "succeeded" and node.attempts and not node.cached_from:
        # A resume may replace the result, which can then still be downloaded from its attempt.
        node.attempts[-1].outputs = node.attempts[-1].outputs | node.outputs
    node.outputs, node.metrics = {}, {}
    node.kept = node.tolerated = False
    node.items = node.objective = node.trial = None
    _set_state(node, "pending")


def _cancel(node: Node, at: datetime) -> None:
    """End a node that a forced cancel, or a fault in the scheduler, has left unfinished."""
    if node.attempts and node.attempts[-1].finished_at is None:
        node.attempts[-1].finished_at = at
    if node.trial:
        node.trial = node.trial.model_copy(update={"state": "cancelled"})
    _set_state(node, "cancelled", "the run ended first")


def _update_node(node: Node, event: NodeEvent) -> None:
    match event:
        case internal.NodeScheduled():
            node.cached_from = None
        case internal.NodeEntered():
            _set_state(node, "running")
        case events.NodeExpanded():
            node.items = len(event.items)
            _set_state(node, "running")
        case internal.PoolWanted():
            _set_state(node, "waiting", waiting_for(event.portions))
            node.waits_for = "pool"
        case internal.PoolAnswered():
            _set_state(node, "pending")
        case events.GateReached():
            _reach_gate(node, event)
        case events.GateClosed() if node.approval and event.by:
            node.approval.approved, node.approval.by = event.outcome == "approved", event.by
            node.approval.comment, node.approval.answered_at = event.comment, event.time
        case events.NodeSucceeded() if event.cached_from:
            node.cached_from = event.cached_from
        case events.NodeWaiting():
            _attempt_of(node, event)
            node.state, node.reason = "waiting", event.facts.message or event.facts.reason
        case events.NodeStarted():
            attempt = _attempt_of(node, event)
            attempt.started_at, attempt.executor = event.started_at, event.executor
            _set_state(node, "running")
        case events.NodeSucceeded():
            attempt = _attempt_of(node, event)
            attempt.finished_at, attempt.outputs = event.finished_at, event.undeclared
        case events.NodeFailed():
            attempt = _attempt_of(node, event)
            attempt.finished_at, attempt.facts = event.finished_at, event.facts
            attempt.outputs = event.outputs
        case events.FailureJudged(verdict="wait"):
            node.until, node.wait = event.deadline, Failure(**dict(event))
        case events.FailureJudged():
            attempt = _attempt_of(node, event)
            attempt.failure, attempt.budget = Failure(**dict(event)), event.budget
            attempt.evidence = event.evidence
            if event.retry_at:
                _set_state(node, "waiting", event.message, event.retry_at)
        case events.RetryRequested():
            _set_state(node, "pending")
        case internal.NodeUnblocked() if node.attempts:
            last = node.attempts[-1]
            _set_state(node, "running" if last.started_at and not last.finished_at else "pending")
        case events.NodeFinished():
            node.outputs, node.kept, node.tolerated = event.outputs, event.kept, event.tolerated
            if event.state != "succeeded":
                node.cached_from = None
            _set_state(node, event.state, event.reason)


def _reach_gate(node: Node, gate: events.GateReached) -> None:
    reason = "sleeping"
    if gate.waits_for == "approval":
        node.approval = Approval(message=gate.message, inputs=gate.inputs, approvers=gate.approvers)
        reason = f"waiting for approval: {gate.message}".removesuffix(": ")
    _set_state(node, "waiting", reason, gate.until)
    node.waits_for = gate.waits_for


def _set_state(
    node: Node, state: NodeStateName, reason: str = "", until: datetime | None = None
) -> None:
    node.state, node.reason, node.until, node.wait = state, reason, until, None
    node.waits_for = None


def _attempt_of(node: Node, event: NodeEvent) -> Attempt:
    """The attempt that an event is about. The first event of an attempt adds it to the node."""
    if not node.attempts or node.attempts[-1].number != event.attempt:
        node.attempts.append(Attempt(number=event.attempt))
    return node.attempts[-1]

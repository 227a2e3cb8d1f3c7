"""A run with what only the dashboard asks of it: its graph, its inputs and its timeline. No I/O."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Literal

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.plan import model as plans
from refloat.protocol import events, internal
from refloat.protocol.events import Event, NodeEvent
from refloat.protocol.node_ids import child_id, is_inside, item_number, short_name
from refloat.runs.models import Node, Run
from refloat.runs.projection import in_order, update


class Span(Model):
    """A stretch of an attempt's life. It has no `end` while it lasts."""

    kind: Literal["queued", "waiting", "running", "backoff"]
    attempt: int
    start: datetime
    end: datetime | None = None
    failed: bool = False
    note: str = ""


class GraphNode(Node):
    kind: Literal["task", "resource", "call", "loop", "search"] = "task"
    after: list[str] = Field(default_factory=list)
    """The ids of the nodes that it waits for."""
    counts: dict[str, int] = Field(default_factory=dict)
    """Of the nodes directly in it, by state."""
    spans: list[Span] = Field(default_factory=list)


class NodeDetail(GraphNode):
    inputs: dict[str, Json] = Field(default_factory=dict)


class RunDetails:
    def __init__(self, run_id: str) -> None:
        self.run = Run(run_id=run_id)
        self.submission = events.RunSubmitted(source="")
        """As it was made, or as the last retry revised it."""
        self._plan: plans.Plan | None = None
        self._inputs: dict[str, dict[str, Json]] = {}
        self._spans: dict[str, list[Span]] = defaultdict(list)

    def add(self, event: Event) -> None:
        update(self.run, event)
        match event:
            case events.RunSubmitted():
                self.submission = event
            case internal.RunCompiled():
                self._plan = event.plan
            case events.RunResumed() if event.revision:
                self.submission, self._plan = event.revision.submission, event.revision.plan
            case internal.NodeScheduled() | internal.NodeEntered():
                self._inputs[event.node_id] = event.inputs
        if isinstance(event, NodeEvent):
            self._time(event, self._spans[event.node_id])

    def select(self, parent: str | None, state: str | None, *, deep: bool) -> list[Node]:
        """The nodes directly in `parent`; with `deep`, all below it that have made an attempt."""
        nodes = (
            in_order(self.run.nodes) if deep else [n for n in self.run.nodes if n.parent == parent]
        )
        if deep:
            attempted = (node for node in nodes if self._spans.get(node.id))
            nodes = [node for node in attempted if not parent or is_inside(node.id, parent)]
        elif parent and self.run.node(parent).items is not None:
            nodes.sort(key=lambda node: item_number(node.id))
        return [node for node in nodes if state in (None, node.state)]

    def describe(self, nodes: list[Node]) -> list[GraphNode]:
        counts = {node.id: Counter[str]() for node in nodes}
        for node in self.run.nodes:
            if node.parent in counts:
                counts[node.parent][node.state] += 1
        described = []
        for node in nodes:
            if unreached := (node.items or 0) - counts[node.id].total():
                counts[node.id]["pending"] += max(unreached, 0)
            spec = self._spec(node)
            extra = (
                {
                    "kind": spec.body.kind,
                    "after": [child_id(node.parent, name) for name in spec.after],
                }
                if spec
                else {}
            )
            described.append(
                GraphNode(
                    **dict(node),
                    **extra,
                    counts=counts[node.id],
                    spans=self._spans.get(node.id, []),
                )
            )
        return described

    def detail(self, node: Node) -> NodeDetail:
        return NodeDetail(**dict(self.describe([node])[0]), inputs=self._inputs.get(node.id, {}))

    def _spec(self, node: Node) -> plans.NodeSpec | None:
        if self._plan is None:
            return None
        if node.parent is None:
            return self._plan.graphs[self._plan.entry].nodes.get(node.id)
        around = self._spec(self.run.node(node.parent))
        match around and around.body:
            case plans.Loop(each=each) | plans.Search(each=each):
                return each
            case plans.Call(graph=graph):
                return self._plan.graphs[graph].nodes.get(short_name(node.id))
        return None

    def _time(self, event: NodeEvent, spans: list[Span]) -> None:
        def turn(kind: Json, at: datetime, note: str = "") -> None:
            if spans and spans[-1].end is None:
                at = spans[-1].end = max(at, spans[-1].start)
            if kind:
                spans.append(Span(kind=kind, attempt=event.attempt, start=at, note=note))

        match event:
            case internal.NodeScheduled():
                turn("queued", event.time)
            case events.NodeWaiting():
                turn("waiting", event.observed_at, event.facts.message or event.facts.reason)
            case internal.NodeUnblocked():
                ran = any(
                    span.kind == "running" and span.attempt == event.attempt for span in spans
                )
                turn("running" if ran else "queued", event.observed_at)
            case events.NodeStarted():
                turn("running", event.started_at)
            case events.AttemptEnded():
                turn(None, event.finished_at)
                if spans and isinstance(event, events.NodeFailed):
                    spans[-1].failed, spans[-1].note = (
                        True,
                        event.facts.message or event.facts.reason,
                    )
            case events.FailureJudged() if event.retry_at:
                turn("backoff", event.time, event.rule)
            case events.RetryRequested() | events.NodeFinished():
                turn(None, event.time)

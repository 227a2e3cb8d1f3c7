"""A run with what the dashboard shows beyond `Run`: its graph, inputs and timeline. No I/O.

`RunDetails` passes each event to a `RunProjection` and a `Timeline`, and joins their results with
the plan, which says what kind each node is and what it waits for.
"""

from collections import Counter
from typing import Literal

from pydantic import Field

from refloat.common.model import Json
from refloat.plan import model as plans
from refloat.protocol import events, internal
from refloat.protocol.events import Event, NodeEvent
from refloat.protocol.node_ids import child_id, is_inside, item_number, short_name
from refloat.runs.models import Node
from refloat.runs.projection import RunProjection, in_tree_order
from refloat.runs.timeline import Span, Timeline


class GraphNode(Node):
    """A node, with its place in the graph and the timeline of its attempts."""

    kind: Literal["task", "resource", "call", "loop", "search"] = "task"
    after: list[str] = Field(default_factory=list)
    """The ids of the nodes that it waits for."""
    counts: dict[str, int] = Field(default_factory=dict)
    """How many of its direct children are in each state."""
    spans: list[Span] = Field(default_factory=list)


class NodeDetail(GraphNode):
    """A node of the graph, with the inputs that it was last given."""

    inputs: dict[str, Json] = Field(default_factory=dict)


class RunDetails:
    """All that the gateway knows of one run. Give it each event of the journal once, in order."""

    def __init__(self, run_id: str) -> None:
        self._projection = RunProjection(run_id)
        self._timeline = Timeline()
        self._plan: plans.Plan | None = None
        self._inputs: dict[str, dict[str, Json]] = {}
        self.run = self._projection.run
        self.submission = events.RunSubmitted(source="")
        """The original submission, or the revision that the last resume made of it."""

    def apply(self, event: Event) -> None:
        self._projection.apply(event)
        match event:
            case events.RunSubmitted():
                self.submission = event
            case internal.RunCompiled():
                self._plan = event.plan
            case events.RunResumed() if event.revision:
                self.submission = event.revision.submission
                self._plan = event.revision.plan
            case internal.NodeScheduled() | internal.NodeEntered():
                self._inputs[event.node_id] = event.inputs
        if isinstance(event, NodeEvent):
            self._timeline.apply(event)

    def select(self, parent: str | None, state: str | None, *, deep: bool) -> list[Node]:
        """The children of `parent`, or with `deep` all its descendants that have had an attempt."""
        if deep:
            nodes = [
                node
                for node in in_tree_order(self.run.nodes)
                if self._timeline.spans(node.id) and (not parent or is_inside(node.id, parent))
            ]
        else:
            nodes = [node for node in self.run.nodes if node.parent == parent]
            if parent and self._projection.node(parent).items is not None:
                nodes.sort(key=lambda node: item_number(node.id))
        return [node for node in nodes if state in (None, node.state)]

    def graph_nodes(self, nodes: list[Node]) -> list[GraphNode]:
        """Describe many nodes at once, because counting children takes a pass over the run."""
        counts = {node.id: Counter[str]() for node in nodes}
        for node in self.run.nodes:
            if node.parent in counts:
                counts[node.parent][node.state] += 1
        return [self._graph_node(node, counts[node.id]) for node in nodes]

    def node_detail(self, node: Node) -> NodeDetail:
        [graph_node] = self.graph_nodes([node])
        return NodeDetail(**dict(graph_node), inputs=self._inputs.get(node.id, {}))

    def _graph_node(self, node: Node, counts: Counter[str]) -> GraphNode:
        # An item has no node until its loop reaches it, and counts as pending until then.
        if unreached := (node.items or 0) - counts.total():
            counts["pending"] += max(unreached, 0)
        graph_node = GraphNode(**dict(node), counts=counts, spans=self._timeline.spans(node.id))
        if spec := self._spec(node):
            graph_node.kind = spec.body.kind
            graph_node.after = [child_id(node.parent, name) for name in spec.after]
        return graph_node

    def _spec(self, node: Node) -> plans.NodeSpec | None:
        """The node's definition in the plan, which is found through that of its parent."""
        if self._plan is None:
            return None
        if node.parent is None:
            return self._plan.graphs[self._plan.entry].nodes.get(node.id)
        parent_spec = self._spec(self._projection.node(node.parent))
        match parent_spec and parent_spec.body:
            case plans.Loop(each=each) | plans.Search(each=each):
                return each
            case plans.Call(graph=graph):
                return self._plan.graphs[graph].nodes.get(short_name(node.id))
        return None

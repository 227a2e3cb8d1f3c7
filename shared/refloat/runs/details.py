"""Some nodes of a run, with what the dashboard shows of them: their graph, inputs and timeline.

`RunDetails` passes each event to a `RunProjection` and a `Timeline`, and joins their results with
the plan, which says what kind each node is and what it waits for.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from refloat.common.model import Json
from refloat.plan import model as plans
from refloat.plan.search import Collector
from refloat.protocol import events, internal
from refloat.protocol.events import Event, NodeEvent
from refloat.protocol.node_ids import ancestors, child_id, short_name
from refloat.runs.projection import RunProjection
from refloat.runs.timeline import Timeline
from refloat.runs.views import AttemptOfRun, GraphNode


class RunDetails:
    """Give it, in order, the events of the nodes in `only` and those of the run itself."""

    def __init__(self, run_id: str, only: Collection[str]) -> None:
        self.projection = RunProjection(run_id, only)
        self.inputs: dict[str, dict[str, Json]] = {}
        self.origins: dict[str, AttemptOfRun | None] = {}
        self._timeline = Timeline()
        self._plan: plans.Plan | None = None
        self._generated: dict[str, plans.Plan] = {}

    def apply(self, event: Event) -> None:
        self.projection.apply(event)
        match event:
            case internal.NodeScheduled() | internal.NodeEntered():
                self.inputs[event.node_id] = event.inputs
            case events.NodeSucceeded():
                self.origins[event.node_id] = origin_of(event)
            case internal.RunCompiled():
                self._plan = event.plan
            case internal.GraphCompiled() if event.plan:
                self._generated[event.node_id] = event.plan
            case events.RunResumed() if event.revision:
                self._plan = event.revision.plan
        if isinstance(event, NodeEvent):
            self._timeline.apply(event)
        elif isinstance(event, events.EPOCH_ENDS):
            self._timeline.end_epoch(event.time)

    def graph_node(self, node_id: str, counts: Counter[str]) -> GraphNode:
        """`counts` says how many of the node's children are in each state."""
        node = self.projection.node(node_id)
        # An item has no node until its loop reaches it, and counts as pending until then.
        if (unreached := (node.items or 0) - counts.total()) > 0:
            counts["pending"] += unreached
        graph_node = GraphNode(**dict(node), counts=counts, spans=self._timeline.spans(node.id))
        if spec := self.spec(node.id):
            graph_node.kind = spec.body.kind
            graph_node.after = [child_id(node.parent, name) for name in spec.after]
        return graph_node

    def spec(self, node_id: str) -> plans.NodeSpec | None:
        return find_spec(self._plan, self._generated, node_id)[0] if self._plan else None

    def collector(self, node_id: str) -> Collector | None:
        """How the innermost search around the node reads metrics, if there is one."""
        for spec in filter(None, map(self.spec, ancestors(node_id))):
            if isinstance(spec.body, plans.Search):
                return spec.body.study.collector
        return None


def find_spec(
    plan: plans.Plan, generated: Mapping[str, plans.Plan], node_id: str
) -> tuple[plans.NodeSpec | None, plans.Plan]:
    """A node's definition, found through those of the nodes around it, and the plan that has it.

    `generated` has the plans that were compiled while the run went on, by the nodes that call them.
    """
    top, *inner = reversed([node_id, *ancestors(node_id)])
    found, parent = plan.graphs[plan.entry].nodes.get(top), top
    for each in inner:
        match found and found.body:
            case plans.Loop(each=item) | plans.Search(each=item):
                found = item
            case plans.Call(graph=graph, generated=None):
                found = plan.graphs[graph].nodes.get(short_name(each))
            case plans.Call() if parent in generated:
                plan = generated[parent]
                found = plan.graphs[plan.entry].nodes.get(short_name(each))
            case _:
                return None, plan
        parent = each
    return found, plan


def origin_of(cached: events.NodeSucceeded) -> AttemptOfRun | None:
    """The attempt that made a result which comes from the cache, if that is on record."""
    if not (cached.cached_from and cached.origin_node):
        return None
    run_uid, _, attempt = cached.origin.split(".")
    return AttemptOfRun(
        run_id=cached.cached_from, run_uid=run_uid, node_id=cached.origin_node, attempt=int(attempt)
    )

"""Walks the nodes of a plan, with those that are nested in groups, loops and searches."""

from collections.abc import Iterator, Mapping

from refloat.plan.model import Call, Graph, Loop, NodeSpec, Plan, Search
from refloat.plan.terms import Term


def every_node(plan: Plan) -> Iterator[NodeSpec]:
    """Yield each node of each graph once, including the `each` of loops and searches."""
    for graph in plan.graphs.values():
        for node in graph.nodes.values():
            yield node
            while isinstance(node.body, Loop | Search):
                node = node.body.each
                yield node


def within(graphs: Mapping[str, Graph], spec: NodeSpec, *, inline_only: bool) -> Iterator[NodeSpec]:
    """Yield a spec and every spec nested in it. A recursive pipeline is visited once."""
    pending, seen = [spec], set[str]()
    for each in pending:
        yield each
        if isinstance(body := each.body, Loop | Search):
            pending.append(body.each)
        elif isinstance(body, Call) and body.graph not in seen and (body.inline or not inline_only):
            seen.add(body.graph)
            pending += () if body.generated else graphs[body.graph].nodes.values()


def terms_within(graphs: Mapping[str, Graph], spec: NodeSpec) -> Iterator[Term]:
    """Yield every term that can read the scope in which a spec stands."""
    for each in within(graphs, spec, inline_only=True):
        yield from each.terms
        if isinstance(each.body, Call) and each.body.inline:
            yield from graphs[each.body.graph].outputs.values()

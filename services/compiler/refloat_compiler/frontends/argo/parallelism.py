"""Works out how many steps of a compiled workflow could run at once.

Inside another pipeline, a workflow's `parallelism` can only be put on each of its graphs and loops.
For most workflows that keeps the total within the limit, and `width` tells whether it does.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from refloat.common import limits
from refloat.plan.model import Call, Graph, Loop, NodeSpec


def width(graphs: Mapping[str, Graph], name: str, recursion: float) -> float:
    """An upper bound for the graph `name`. A recursive call counts as `recursion` steps."""
    known: dict[str, float] = {}

    def of_node(node: NodeSpec, depth: int) -> float:
        if isinstance(node.body, Loop):
            return (node.body.parallelism or math.inf) * of_node(node.body.each, depth)
        return of_graph(node.body.graph, depth + 1) if isinstance(node.body, Call) else 1

    def of_graph(name: str, depth: int) -> float:
        if name not in known and depth < limits.DEPTH:
            known[name] = recursion  # What a call from within the graph itself will find.
            graph = graphs[name]
            widest = 0.0
            for stage in _stages(graph):
                widths = [of_node(graph.nodes[each], depth) for each in stage]
                widest = max(widest, sum(sorted(widths, reverse=True)[: graph.parallelism]))
            known[name] = widest
        return known.get(name, recursion)

    return of_graph(name, 0)


def _stages(graph: Graph) -> list[list[str]]:
    """Divide a graph's nodes into groups that never overlap in time. A dag may be all one group."""
    groups: dict[frozenset[str], list[str]] = defaultdict(list)
    for name, node in graph.nodes.items():
        groups[frozenset(node.after)].append(name)
    is_chain = all(set(groups[earlier]) <= later for earlier, later in pairwise(groups))
    return list(groups.values()) if is_chain else [list(graph.nodes)]

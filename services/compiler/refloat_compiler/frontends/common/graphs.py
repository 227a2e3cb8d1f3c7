"""Finds the dependencies among a graph's nodes, and the cycles in them."""

from collections import deque
from collections.abc import Iterable, Mapping

from refloat.documents.fields import Place
from refloat.plan.model import NodeSpec
from refloat.plan.terms import Term, addresses


def producers(terms: Iterable[Term]) -> list[str]:
    """The names of the sibling nodes that `terms` read."""
    return [address[1] for term in terms for address in addresses(term) if address[0] == "tasks"]


def check_cycles(nodes: Mapping[str, NodeSpec], places: Mapping[str, Place]) -> None:
    """Report each cycle among `nodes` once, at one of its tasks.

    A topological sort removes every node that can run. Each node that is left waits for another
    that is left, so following those edges must come round to a cycle.
    """
    waits_for = {name: {a for a in node.after if a in nodes} for name, node in nodes.items()}
    dependants: dict[str, list[str]] = {name: [] for name in nodes}
    for name, awaited in waits_for.items():
        for other in awaited:
            dependants[other].append(name)

    def remove(names: Iterable[str]) -> None:
        """Remove these nodes, and then each node that has nothing left to wait for."""
        queue = deque(names)
        while queue:
            if waits_for.pop(name := queue.popleft(), None) is not None:
                for dependant in filter(waits_for.__contains__, dependants[name]):
                    waits_for[dependant].discard(name)
                    if not waits_for[dependant]:
                        queue.append(dependant)

    remove([name for name, awaited in waits_for.items() if not awaited])
    while waits_for:
        trail: dict[str, int] = {}
        name = next(iter(waits_for))
        while name not in trail:
            trail[name] = len(trail)
            name = min(waits_for[name])
        cycle = list(trail)[trail[name] :]
        shown = cycle if len(cycle) <= 10 else [*cycle[:5], "…", *cycle[-4:]]
        places[name].problem(
            f"a cycle: {' waits for '.join([*shown, name])}",
            "Remove one of these dependencies. Reading a task's outputs is one too.",
        )
        remove(cycle)

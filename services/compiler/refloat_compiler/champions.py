"""Finds the nodes that decide whether a run replaces the one that its `previous` has found.

An entry of `previous` is a champion if a label that it looks for depends on what it finds. Two runs
that have found the same champion could then both replace it, and the worse one might come last. So
the scheduler lets only one run at a time start such a node, and checks the champion first.
"""

from collections import defaultdict
from collections.abc import Iterable

from refloat.plan.model import Plan
from refloat.plan.nesting import terms_within
from refloat.plan.terms import Term, addresses


def mark_champions(plan: Plan) -> None:
    nodes = plan.graphs[plan.entry].nodes
    for key, wanted in plan.previous.items():
        terms = [plan.labels[name] for name in wanted.labels if name in plan.labels]
        read = {name for name in nodes if _reads(terms, "tasks", name)}
        deciding = read & _depending_on(key, plan)
        # A label may also make the comparison itself, from the output of a task that does not.
        for name in deciding or (read if _reads(terms, "previous", key) else ()):
            nodes[name].challenges = wanted.is_champion = True


def _depending_on(key: str, plan: Plan) -> set[str]:
    """The top nodes that read an entry of `previous`, and all that come after those."""
    pending, dependants = list[str](), defaultdict[str, list[str]](list)
    for name, spec in plan.graphs[plan.entry].nodes.items():
        pending += [name] if _reads(terms_within(plan.graphs, spec), "previous", key) else []
        for earlier in spec.after:
            dependants[earlier].append(name)
    for name in pending:
        pending += dependants.pop(name, ())
    return set(pending)


def _reads(terms: Iterable[Term], root: str, name: str) -> bool:
    return any(a[:2] in ((root,), (root, name)) for term in terms for a in addresses(term))

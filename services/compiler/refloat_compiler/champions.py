"""Finds the nodes that decide whether a run replaces the one that its `previous` has found.

An entry of `previous` is a champion if a label that it looks for depends on what it finds. Two runs
that have found the same champion could then both replace it, and the worse one might come last. So
the scheduler lets only one run at a time start such a node, and checks the champion first.
"""

from collections import defaultdict
from collections.abc import Iterable

from refloat.common.problems import Problem
from refloat.plan.model import NodeSpec, Plan
from refloat.plan.nesting import terms_within, within
from refloat.plan.terms import Term, addresses


def mark_champions(plan: Plan) -> list[Problem]:
    nodes, problems = plan.graphs[plan.entry].nodes, list[Problem]()
    for key, wanted in plan.previous.items():
        labels = {name: plan.labels[name] for name in wanted.labels if name in plan.labels}
        terms = list(labels.values())
        read = {name for name in nodes if _reads(terms, "tasks", name)}
        readers = {n for n in nodes if _reads(terms_within(plan.graphs, nodes[n]), "previous", key)}
        deciding = read & (readers | _after(readers, nodes))
        for name in sorted(deciding):
            problems += _check_state(plan, name, labels)
        if not deciding and _reads(terms, "previous", key):
            # The label makes the comparison itself, as the `when` of the task that publishes does.
            deciding = {
                n for n in readers if _reads([nodes[n].when or ""], "previous", key)
            } or read
        for name in deciding:
            nodes[name].challenges = wanted.is_champion = True
        for name in _after(deciding, nodes):
            nodes[name].follows_challenge = nodes[name].trigger != "always"
    return problems


def _check_state(plan: Plan, name: str, labels: dict[str, Term]) -> list[Problem]:
    """A loop or a group succeeds even if all in it is skipped, and so would always seem to win."""
    spec = plan.graphs[plan.entry].nodes[name]
    read = {a[2:3] for t in labels.values() for a in addresses(t) if a[:2] == ("tasks", name)}
    inside = within(plan.graphs, spec, inline_only=False)
    if read != {("state",)} or spec.when is not None or all(each.when is None for each in inside):
        return []
    label = next(each for each, term in labels.items() if _reads([term], "tasks", name))
    return [
        Problem(
            path=f"labels.{label}",
            message=f"{name} succeeds even if `when` skips all that is in it, so a run that"
            " publishes nothing would become the champion",
            fix=f"Put {name} in a group that has the `when`, and read the state of that group.",
        )
    ]


def _after(names: set[str], nodes: dict[str, NodeSpec]) -> set[str]:
    """The nodes that come after any of these, directly or not."""
    dependants = defaultdict[str, list[str]](list)
    for name, spec in nodes.items():
        for earlier in spec.after:
            dependants[earlier].append(name)
    found = [each for name in names for each in dependants.pop(name, ())]
    for name in found:
        found += dependants.pop(name, ())
    return set(found)


def _reads(terms: Iterable[Term], root: str, name: str) -> bool:
    return any(a[:2] in ((root,), (root, name)) for term in terms for a in addresses(term))

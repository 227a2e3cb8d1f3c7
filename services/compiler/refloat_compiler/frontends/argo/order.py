"""Works out the order of a template's steps, and on which outcomes of the others each one runs.

In `steps`, each group waits for the group before it. In a `dag`, a task has `dependencies` or a
`depends` expression, which can also run it after a failure.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Final

from refloat.common.problems import Invalid, quote, suggest
from refloat.documents.fields import Place
from refloat.plan.terms import Constant, FirstOf, Read, Term, apply, text_operator
from refloat_compiler.frontends.argo.expressions import parse_expr
from refloat_compiler.frontends.argo.fields import by_name, loop_of
from refloat_compiler.frontends.argo.functions import choose
from refloat_compiler.frontends.argo.results import equal, loop_phase, phase
from refloat_compiler.frontends.argo.scope import Scope
from refloat_compiler.frontends.common.fields import child, items, text

_TASK: Final = re.compile(r"([A-Za-z0-9][A-Za-z0-9-]*)(?:\.(\w+))?")
_RESULTS: Final[dict[str | None, list[str]]] = {
    None: ["Succeeded", "Skipped"], "Errored": ["Error"], "Daemoned": [],
    **{name: [name] for name in ("Succeeded", "Failed", "Skipped", "Omitted")},
}  # fmt: skip
"""The phases that satisfy each result in `depends`. None stands for a task's name alone."""


@dataclass
class Order:
    places: dict[str, Place]
    after: dict[str, list[str]] = field(default_factory=dict)
    requires: dict[str, Term] = field(default_factory=dict)
    """For each task, the condition on its dependencies' phases. Empty if all simply have to
    succeed."""
    deciding: list[str] | None = None
    """In a dag with such conditions, the tasks whose outcome is the dag's: its targets, or else the
    tasks that nothing depends on."""

    def ancestors(self, names: list[str]) -> set[str]:
        """The steps in `names`, and all that they wait for, directly or not."""
        found, pending = set(names), list(names)
        while pending:
            more = set(self.after[pending.pop()]) - found
            pending += more
            found |= more
        return found

    def in_sequence(self) -> list[str]:
        """The steps, each after all that it waits for, and otherwise as they are written."""
        position = {name: index for index, name in enumerate(self.places)}
        sorter, sequence = TopologicalSorter({name: self.after[name] for name in self.places}), []
        with suppress(CycleError):  # That is reported once the nodes have been read.
            sorter.prepare()
        while ready := sorted(sorter.get_ready(), key=position.__getitem__):
            sequence += ready
            sorter.done(*ready)
        return sequence


def order_steps(listed: Place) -> Order:
    groups = [group.items() if group.is_list else [group] for group in listed.items()]
    order = Order(by_name([step for group in groups for step in group]))
    before: list[str] = []
    for group in groups:
        names = [text(step, "name") for step in group]
        names = [name for name in names if name in order.places and name not in order.after]
        order.after |= dict.fromkeys(names, before)
        before = names or before
    return order


def order_dag(dag: Place, scope: Scope) -> Order:
    order = Order(by_name(items(dag, "tasks")))
    plain = True
    for name, place in order.places.items():
        order.after[name] = [
            n
            for each in items(place, "dependencies")
            if (n := each.read(lambda t: _existing_task(t, order)))
        ]
        if (depends := child(place, "depends")) and (source := (depends.text() or "").strip()):
            if order.after[name] or child(place, "continueOn"):
                depends.problem(
                    "`depends` goes with neither `dependencies` nor `continueOn`",
                    "Say it all in `depends`.",
                )
            if parsed := depends.try_compute(lambda: parse_depends(source, order)):
                order.after[name], order.requires[name] = parsed
            plain = plain and not re.search(r"[|!.]", source)
    target = child(dag, "target")
    targets = scope.read_static(target, lambda t: [_existing_task(n, order) for n in t.split()])
    if targets:
        wanted = order.ancestors(targets)
        order.places = {name: place for name, place in order.places.items() if name in wanted}
    if plain:
        order.requires = {}
        return order
    inner = {other for name in order.places for other in order.after[name]}
    order.deciding = targets or [name for name in order.places if name not in inner]
    for name in order.places.keys() - order.requires.keys():
        order.requires[name] = apply(
            "all", *(_result(other, None, order) for other in order.after[name])
        )
    return order


def parse_depends(source: str, order: Order) -> tuple[list[str], Term]:
    """The tasks that a `depends` expression names, and the term for its condition."""
    found = [(_existing_task(each[1], order), each[2]) for each in _TASK.finditer(source)]
    names = [*dict.fromkeys(name for name, _ in found)]
    skeleton = _TASK.sub("t", source)
    tests = [_result(*each, order) for each in found]
    # A plain conjunction skips the parser, whose size limit a task with many dependencies exceeds.
    if re.fullmatch(r"\s*t(\s*&&\s*t)*\s*", skeleton):
        return names, apply("all", *tests)
    unreadable = Invalid(
        f"cannot read {quote(source)}", "Join up to 50 tasks with &&, || and !, and brackets."
    )
    if re.search(r"[^t\s&|!()]|t\s*[t(]", skeleton):
        raise unreadable
    remaining = iter(tests)
    try:
        return names, parse_expr(skeleton, lambda _: next(remaining))
    except Invalid:
        raise unreadable from None


def _existing_task(name: str, order: Order) -> str:
    if name not in order.places:
        raise Invalid(f"there is no task {quote(name)}", suggest(name, order.places, "tasks"))
    return name


def _result(name: str, result: str | None, order: Order) -> Term:
    """The term for `<name>.<result>` in a `depends` expression."""

    def none_has(outcome: str) -> Term:
        count = FirstOf(
            options=[Read(address=("tasks", name, "items", outcome)), Constant(value=0)]
        )
        return equal(count, Constant(value=0))

    if result == "AnySucceeded":
        return apply("not", none_has("succeeded"))
    if result == "AllFailed":
        return choose(
            none_has("failed"),
            Constant(value=False),
            apply("all", none_has("succeeded"), none_has("skipped")),
        )
    if result not in _RESULTS:
        known = [*filter(None, _RESULTS), "AnySucceeded", "AllFailed"]
        raise Invalid(
            f"a task has no result {quote(result)}", suggest(result or "", known, "results")
        )
    status = loop_phase(name) if loop_of(order.places[name]) else phase("tasks", name)
    return text_operator("in", status, Constant(value=_RESULTS[result]))

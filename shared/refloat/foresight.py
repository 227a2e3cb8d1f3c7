"""What is known about each step of a plan before anything has run."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from refloat.identity import digest
from refloat.model import Json
from refloat.plan import Call, Loop, Node, Plan, Runnable
from refloat.problems import Invalid
from refloat.terms import ABSENT, Term, addresses, evaluate

_ITEMS: Final = 50
_USES: Final = 20
"""How many of a loop's items, and of a graph's different uses, are looked at."""


class Foreseen(NamedTuple):
    body: Runnable
    inputs: dict[str, Json]
    """Those that depend only on what was submitted."""
    may_run: bool


def foresee(plan: Plan, params: dict[str, Json]) -> Iterator[Foreseen]:
    uses: dict[str, set[str]] = {plan.entry: set()}
    pending = [(node, {"params": params}, True) for node in plan.graphs[plan.entry].nodes.values()]
    for node, scope, may_run in pending:  # It grows as calls and loops are met.
        if node.when is not None and _known(node.when, scope) is False:
            scope, may_run = {}, False
        values = {name: _known(term, scope) for name, term in node.inputs.items()}
        inputs = {name: value for name, value in values.items() if value is not ABSENT}
        match node.body:
            case Loop(each=each):
                pending += ((each, inner, may_run) for inner in _item_scopes(scope, inputs))
            case Call(graph=name, inline=inline):
                outer = {k: v for k, v in scope.get("params", {}).items() if k not in node.inputs}
                inner = {**scope, "params": outer | inputs} if inline else {"params": inputs}
                seen, use = uses.setdefault(name, set()), digest([inner, may_run])
                if use not in seen and len(seen) < _USES:
                    seen.add(use)
                    pending += ((each, inner, may_run) for each in plan.graphs[name].nodes.values())
            case body:
                yield Foreseen(body, inputs, may_run)


def every_node(plan: Plan) -> Iterator[Node]:
    for graph in plan.graphs.values():
        for node in graph.nodes.values():
            yield node
            while isinstance(node.body, Loop):
                yield (node := node.body.each)


def _item_scopes(scope: dict[str, Json], inputs: dict[str, Json]) -> list[dict[str, Json]]:
    outer = {"params": scope.get("params", {})}
    items = inputs["items"][:_ITEMS] if isinstance(inputs.get("items"), list) else []
    return [outer | {"item": item, "index": n} for n, item in enumerate(items)] or [outer]


def _known(term: Term, scope: dict[str, Json]) -> Json:
    def is_known(address: tuple[str, ...]) -> bool:
        return address[0] in scope and (address[0] != "params" or address[1:2] in names)

    names = {(name,) for name in scope.get("params", ())}
    if all(map(is_known, addresses(term))):
        with suppress(Invalid):  # The front end has reported it, or its own attempt will.
            return evaluate(term, scope)
    return ABSENT

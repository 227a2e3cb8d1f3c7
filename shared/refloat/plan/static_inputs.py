"""What is known about each step of a plan before anything has run."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.plan.identity import digest
from refloat.plan.model import Call, Loop, NodeSpec, Plan, Runnable, Search, Task
from refloat.plan.terms import ABSENT, Convert, Term, addresses, children, evaluate, inputs_read

_ITEMS: Final = 50
_USES: Final = 20
"""How many of a loop's items, and of a graph's different uses, are looked at."""
_ANY_RUN: Final = {
    "run": {
        "id": "sample",
        "uid": "0" * 16,
        "name": "sample",
        "started_at": "2000-01-01T00:00:00Z",
    },
    "node": {"id": "sample"},
}


class StaticNode(NamedTuple):
    body: Runnable
    inputs: dict[str, Json]
    """Those that depend only on what was submitted."""
    may_run: bool


def static_nodes(plan: Plan, params: dict[str, Json]) -> Iterator[StaticNode]:
    uses: dict[str, set[str]] = {plan.entry: set()}
    pending = [
        (node, {"params": params, **_ANY_RUN}, True)
        for node in plan.graphs[plan.entry].nodes.values()
    ]
    for node, scope, may_run in pending:  # It grows as calls and loops are met.
        if node.when is not None and _known(node.when, {**scope, "run": {}}) is False:
            scope, may_run = {}, False
        values = {name: _known(term, scope) for name, term in node.inputs.items()}
        inputs = {name: value for name, value in values.items() if value is not ABSENT}
        match node.body:
            case Loop(each=each):
                pending += ((each, inner, may_run) for inner in _item_scopes(scope, inputs))
            case Search(each=each, study=study):
                # Only some trials may be too large for the cluster, so it is asked of one alone.
                scopes = _item_scopes(scope, {"items": study.samples()})
                pending += ((each, inner, may_run and not n) for n, inner in enumerate(scopes))
            case Call(graph=name, inline=inline):
                outer = {k: v for k, v in scope.get("params", {}).items() if k not in node.inputs}
                inner = (
                    {**scope, "params": outer | inputs}
                    if inline
                    else {"params": inputs, **_ANY_RUN}
                )
                seen, use = uses.setdefault(name, set()), digest([inner, may_run])
                if use not in seen and len(seen) < _USES:
                    seen.add(use)
                    pending += ((each, inner, may_run) for each in plan.graphs[name].nodes.values())
            case body:
                yield StaticNode(body, inputs, may_run)


def every_node(plan: Plan) -> Iterator[NodeSpec]:
    for graph in plan.graphs.values():
        for node in graph.nodes.values():
            yield node
            while isinstance(node.body, Loop | Search):
                yield (node := node.body.each)


def _item_scopes(scope: dict[str, Json], inputs: dict[str, Json]) -> list[dict[str, Json]]:
    outer = {"params": scope.get("params", {}), **_ANY_RUN}
    items = inputs["items"][:_ITEMS] if isinstance(inputs.get("items"), list) else []
    return [outer | {"item": item, "index": n} for n, item in enumerate(items)] or [outer]


def _known(term: Term, scope: dict[str, Json]) -> Json:
    def is_known(address: tuple[str, ...]) -> bool:
        if address[0] == "run" and address[1:2] not in {(key,) for key in scope.get("run", ())}:
            return False
        return address[0] in scope and (address[0] != "params" or address[1:2] in names)

    names = {(name,) for name in scope.get("params", ())}
    if all(map(is_known, addresses(term))):
        with suppress(Invalid):  # The front end has reported it, or its own attempt will.
            return evaluate(term, scope)
    return ABSENT


def inputs_affecting_pod(body: Runnable) -> set[str]:
    if isinstance(body, Task):
        terms = [body.image or "", *body.requests.values(), *body.limits.values()]
        terms += [
            *(secret.name for secret in body.secrets.values()),
            *([body.pod.term] if body.pod else []),
        ]
    else:
        terms = [body.manifest.term]
    return inputs_read(leaf for term in terms for leaf in _outside_arguments(term))


def _outside_arguments(term: Term) -> Iterator[Term]:
    """The innermost terms, but for those in places where any text will do."""
    if not children(term):
        yield term
    elif not (isinstance(term, Convert) and term.to == "argument"):
        for child in children(term):
            yield from _outside_arguments(child)

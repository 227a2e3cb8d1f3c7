"""Works out which inputs of each task and resource are known before anything has run.

An input is known if it depends only on constants and on the run's parameters, and not on another
node's output. The compiler validates bodies with those inputs, and the executor uses them for its
dry run. A mistake such as a bad image name is thus found at submission, and not when the run
reaches that node.

Large loops and recursive graphs are only sampled. The executor checks every attempt again anyway.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Final, NamedTuple, TypeAlias

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.expressions import budget
from refloat.plan.gates import Gate
from refloat.plan.identity import digest
from refloat.plan.model import Call, Loop, NodeSpec, Plan, Runnable, Search, Task
from refloat.plan.terms import (
    ABSENT,
    Address,
    Convert,
    Term,
    addresses,
    children,
    evaluate,
    inputs_read,
)

_MAX_LOOP_ITEMS: Final = 50
"""How many of a loop's first items are looked at."""
_MAX_GRAPH_USES: Final = 20
"""With how many different sets of inputs a graph is looked at. This also ends a recursion."""
_SAMPLE_RUN: Final = {
    "run": {
        "id": "sample",
        "uid": "0" * 16,
        "name": "sample",
        "started_at": "2000-01-01T00:00:00Z",
        "scheduled_at": "2000-01-01T00:00:00Z",
    },
    "node": {"id": "sample"},
}
"""Made-up values for `run` and `node`, so that terms which read them can be evaluated."""


_Pending: TypeAlias = tuple[NodeSpec, dict[str, Json], bool]
"""A node to look at, what is known in its scope, and whether it may run."""


class StaticNode(NamedTuple):
    """One use of a task or a resource, with what is known about it at submission."""

    body: Runnable
    inputs: dict[str, Json]
    """The inputs that depend only on what was submitted. The others are left out."""
    may_run: bool
    """False if a condition already rules the node out, and for a search's later samples."""


def static_nodes(
    plan: Plan, params: dict[str, Json], *, with_imports: bool = False
) -> Iterator[StaticNode]:
    """Yield each task and resource that can be reached from the plan's entry graph.

    A body is yielded once for each loop item or call that is looked at, with the inputs of that
    use. With `with_imports`, the outputs of nodes that run nothing are known too, such as the
    artifact of a KFP importer.
    """

    def enter(name: str, scope: dict[str, Json], may_run: bool) -> list[_Pending]:
        if with_imports:
            scope = scope | {"tasks": _results_without_work(plan, name, scope)}
        return [(node, scope, may_run) for node in plan.graphs[name].nodes.values()]

    uses: dict[str, set[str]] = {plan.entry: set()}
    pending = enter(plan.entry, {"params": params, **_SAMPLE_RUN}, True)
    for node, scope, may_run in pending:  # The list grows as calls and loops are expanded.
        # The sample run is hidden from `when`, so that its made-up values rule out no node.
        if node.when is not None and _evaluate_if_known(node.when, {**scope, "run": {}}) is False:
            scope = {}
            may_run = False
        inputs = _known(node.inputs, scope)
        match node.body:
            case Loop(each=each):
                pending += ((each, inner, may_run) for inner in _item_scopes(scope, inputs))
            case Search(each=each, study=study):
                # Only the first sample counts as `may_run`, so a dry run sends only that one. A
                # cluster that refuses the largest trials can still run the others.
                scopes = _item_scopes(scope, {"items": study.samples()})
                pending += ((each, inner, may_run and n == 0) for n, inner in enumerate(scopes))
            case Gate():
                continue
            case Call() if node.body.generated:
                continue
            case Call(graph=name, inline=inline):
                outer = {k: v for k, v in scope.get("params", {}).items() if k not in node.inputs}
                inner = (
                    {**scope, "params": outer | inputs}
                    if inline
                    else {"params": inputs, **_SAMPLE_RUN}
                )
                seen = uses.setdefault(name, set())
                use = digest([inner, may_run])
                if use not in seen and len(seen) < _MAX_GRAPH_USES:
                    seen.add(use)
                    pending += enter(name, inner, may_run)
            case body:
                yield StaticNode(body, inputs, may_run)


def _results_without_work(plan: Plan, graph: str, scope: dict[str, Json]) -> dict[str, Json]:
    """Return the known results of those nodes of `graph` that call a graph with no nodes."""
    results = {}
    for name, node in plan.graphs[graph].nodes.items():
        called = plan.graphs.get(node.body.graph) if isinstance(node.body, Call) else None
        if called and not called.nodes:
            outputs = _known(called.outputs, {"params": _known(node.inputs, scope)})
            if node.when is None and outputs.keys() == called.outputs.keys():
                results[name] = {"outputs": outputs}
    return results


def _known(terms: Mapping[str, Term], scope: dict[str, Json]) -> dict[str, Json]:
    values = {name: _evaluate_if_known(term, scope) for name, term in terms.items()}
    return {name: value for name, value in values.items() if value is not ABSENT}


def _item_scopes(scope: dict[str, Json], inputs: dict[str, Json]) -> list[dict[str, Json]]:
    """Return a scope for each known item of a loop, or else one scope with no item."""
    outer = {"params": scope.get("params", {}), "tasks": scope.get("tasks", {}), **_SAMPLE_RUN}
    items = inputs["items"][:_MAX_LOOP_ITEMS] if isinstance(inputs.get("items"), list) else []
    return [outer | {"item": item, "index": n} for n, item in enumerate(items)] or [outer]


def _evaluate_if_known(term: Term, scope: dict[str, Json]) -> Json:
    """Return the value of `term` if all that it reads is in `scope`, and otherwise ABSENT.

    Simply evaluating it would be wrong. A term with a default would give that default for a value
    that is only unknown so far.
    """

    def is_known(address: Address) -> bool:
        root = address[0]
        if root in ("run", "params"):  # These two may be known only in part.
            return len(address) > 1 and address[1] in scope.get(root, ())
        if root == "tasks":
            return address[2:3] == ("outputs",) and address[1] in scope.get(root, ())
        return root in scope

    if all(map(is_known, addresses(term))):
        # The front end has reported any error, or else the attempt will.
        with suppress(Invalid), budget.optional():
            return evaluate(term, scope)
    return ABSENT


def inputs_affecting_pod(body: Runnable) -> set[str]:
    """Return the inputs whose values can decide whether the cluster accepts the body's object.

    These are the inputs that the image, the resources, a secret's name or a manifest reads. An
    input that is only used as an argument does not count.
    """
    if isinstance(body, Task):
        terms = [body.image or "", *body.requests.values(), *body.limits.values()]
        terms += (secret.name for secret in body.secrets.values())
        if body.pod:
            terms.append(body.pod.term)
    else:
        terms = [body.manifest.term]
    return inputs_read(leaf for term in terms for leaf in _outside_arguments(term))


def _outside_arguments(term: Term) -> Iterator[Term]:
    """Yield the leaves of `term`, except those in an `argument`, where any text is valid."""
    if not children(term):
        yield term
    elif not (isinstance(term, Convert) and term.to == "argument"):
        for child in children(term):
            yield from _outside_arguments(child)

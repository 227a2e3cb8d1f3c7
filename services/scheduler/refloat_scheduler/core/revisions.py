"""Compares two plans, to find the nodes that a revision of a run changes.

A revision is a resume with a new source or new parameters. Identities decide in the end what runs
again. This comparison is needed earlier, to tell which `finally` tasks may have undone work that
the changed nodes will need.
"""

from collections.abc import Iterator, Set
from typing import Final

from refloat.common.model import Json
from refloat.plan.model import Call, Graph, Loop, NodeSpec, Search
from refloat.plan.previous import found_runs
from refloat.plan.terms import Term, addresses
from refloat.protocol.events import Revision
from refloat_scheduler.core.state import Frame, NodeState, RunState

_NO_EFFECT: Final = {
    "retry": True, "timeout": True, "interruptible": True, "cache": True, "reuse": True,
    "challenges": True, "follows_challenge": True,
    "body": {
        "origins": True, "requests": True, "limits": True, "parallelism": True, "graph": True,
        "each": True, "study": {"trials"}, "pod": {"lines"}, "manifest": {"lines"},
        "step": {"codebase"}, "media": True,
    },
}  # fmt: skip
"""The fields of a NodeSpec that cannot change its result, or that are compared separately."""
_PREVIOUS: Final = "$previous"
"""Among the changed parameters, this says that `previous` has found other runs."""


def changed_nodes(run: RunState, revision: Revision) -> Iterator[NodeState]:
    """Yield the nodes whose definition or parameters differ, but not those that depend on them."""
    old, new = run.params, revision.params
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    if run.plan and found_runs(run.plan.previous) != found_runs(revision.plan.previous):
        changed.add(_PREVIOUS)
    if run.root:
        yield from _in_graph(run.root, revision.plan.graphs[revision.plan.entry], changed, revision)


def _in_graph(
    frame: Frame, graph: Graph, changed: Set[str], revision: Revision
) -> Iterator[NodeState]:
    if graph.nodes.keys() - frame.nodes.keys():  # A new node may come after any of them.
        yield from frame.nodes.values()
        return
    for name, node in frame.nodes.items():
        if name in graph.nodes:
            yield from _in_node(node, graph.nodes[name], changed, revision)


def _in_node(
    node: NodeState, spec: NodeSpec, changed: Set[str], revision: Revision
) -> Iterator[NodeState]:
    body, inner = spec.body, node.inner
    passed = {name for name, term in spec.inputs.items() if _reads(term, changed)}
    conditions = (term for term in (spec.when, spec.requires) if term is not None)
    if _without_placement(spec) != _without_placement(node.spec) or any(
        _reads(term, changed) for term in conditions
    ):
        yield node
    elif isinstance(body, Call) and inner and not body.generated:
        inherited = changed - spec.inputs.keys() if body.inline else set()
        yield from _in_graph(inner, revision.plan.graphs[body.graph], inherited | passed, revision)
    elif passed or (isinstance(body, Call) and inner):  # A generated graph may come out anyhow.
        yield node
    elif isinstance(body, Loop | Search) and inner:
        for item in inner.nodes.values():
            yield from _in_node(item, body.each, changed, revision)


def _without_placement(spec: NodeSpec) -> Json:
    return spec.model_dump(exclude=_NO_EFFECT)  # type: ignore[arg-type]


def _reads(term: Term, params: Set[str]) -> bool:
    if _PREVIOUS in params and any(address[0] == "previous" for address in addresses(term)):
        return True
    found = (address for address in addresses(term) if address[0] == "params")
    return bool(params) and any(len(address) == 1 or address[1] in params for address in found)

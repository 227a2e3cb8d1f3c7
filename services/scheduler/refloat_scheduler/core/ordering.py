"""Finds the upstream nodes whose side effects a node may read.

`after` is how people say that a task reads what another wrote somewhere else, such as in a table or
on a volume. No digest covers such data. We say that the node *follows* those upstream nodes, and
its result holds only until one of them runs again.
"""

import re
from collections.abc import Mapping
from typing import Final

from refloat.plan.identity import digest
from refloat.plan.model import Call, Graph, NodeSpec, Resource, Task
from refloat.plan.nesting import terms_within, within
from refloat.plan.terms import addresses
from refloat_scheduler.core.state import NodeState, Ordering, RunState

_SHARED_VOLUME: Final = re.compile(r'"(persistentVolumeClaim|hostPath|nfs|csi|cephfs)":')


def ordering_of(run: RunState, spec: NodeSpec) -> Ordering:
    """Work out which upstream nodes a node follows, once for each spec.

    An upstream node whose outputs it reads is covered by its identity instead, unless the user also
    named that node in `after`, or the node shares files with others.
    """
    if not spec.after:
        return Ordering()
    if id(spec) not in run.orderings:
        everything = any(map(_shares_files, within(run.graphs, spec, inline_only=False)))
        read = (
            set() if everything or spec.trigger != "succeeded" else _outputs_read(run.graphs, spec)
        )
        names = [name for name in spec.after if name not in read or name in spec.follows]
        run.orderings[id(spec)] = Ordering(tuple(names), everything)
    return run.orderings[id(spec)]


def shares_files(run: RunState, graph: str) -> bool:
    """Whether any node of a graph, at any depth, uses files that it shares with others."""
    return any(
        map(_shares_files, within(run.graphs, NodeSpec(body=Call(graph=graph)), inline_only=False))
    )


def followed(run: RunState, node: NodeState) -> list[NodeState]:
    """Return the upstream nodes that this node follows."""
    return [node.frame.nodes[name] for name in ordering_of(run, node.spec).follows]


def is_followed(run: RunState, node: NodeState) -> bool:
    """Whether a later node may read the side effects of this one, or of a group around it."""
    around: NodeState | None = node
    while around:
        readers = (each for each in around.dependants if each.spec.trigger == "succeeded")
        if any(around.name in ordering_of(run, each.spec).follows for each in readers):
            return True
        around = around.frame.owner
    return False


def effects_before(run: RunState, node: NodeState) -> list[str]:
    """Name the attempts whose side effects the node may read, for its cache key.

    So the node is served from the cache only if the nodes that it follows were too, with the same
    results.
    """
    found, around = [], list[NodeState]([node])
    for each in around:
        around += filter(None, [each.frame.owner])
        pending, seen = followed(run, each), set[str]()
        is_transitive = ordering_of(run, each.spec).shares_files
        for other in pending:
            if other.id not in seen:
                seen.add(other.id)
                found.append(_effects_of(other))
                if is_transitive:
                    pending += (other.frame.nodes[name] for name in other.spec.after)
                elif other.outcome == "skipped":
                    pending += followed(run, other)
    return found


def _effects_of(node: NodeState) -> str:
    """Digest which attempts made a node's results.

    The digest is stored on the node, because every item of a loop may ask for that of a large
    group.
    """
    if not node.effects:
        inside = (node, *(node.inner.walk() if node.inner else ()))
        ran = (each for each in inside if each.outcome != "skipped" and not each.inner)
        node.effects = digest([each.history.result and each.history.result.origin for each in ran])
    return node.effects


def _outputs_read(graphs: Mapping[str, Graph], spec: NodeSpec) -> set[str]:
    found = (address for term in terms_within(graphs, spec) for address in addresses(term))
    return {
        address[1] for address in found if address[0] == "tasks" and address[2:3] == ("outputs",)
    }


def _shares_files(spec: NodeSpec) -> bool:
    """Such a step may read what any step before it wrote, whatever values it is passed."""
    if not isinstance(body := spec.body, Task | Resource):
        return False
    if isinstance(body, Task) and body.shared_folder:
        return True
    manifest = body.pod if isinstance(body, Task) else body.manifest
    return bool(manifest and _SHARED_VOLUME.search(manifest.model_dump_json(include={"term"})))

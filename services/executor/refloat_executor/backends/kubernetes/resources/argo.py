"""Reads `status.nodes` of an Argo Workflow, which says what each pod meant for the outcome."""

import re
from collections.abc import Iterator
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at, select

_FAILED: Final = ("Failed", "Error")
_NAMED_CHILD: Final = re.compile(r"child '([^']+)' failed")
_TRY: Final = re.compile(r"\(\d+\)$")
"""How the name of one try of a retried node ends."""


def node_id_of(pod: Json) -> str:
    return str((at(pod, "metadata.annotations") or {}).get("workflows.argoproj.io/node-id", ""))


def nodes_of(workflow: Json) -> dict[str, Json]:
    """The nodes by id. There are none if Argo has compressed them or moved them to its database."""
    return at(workflow, "status.nodes") or {}


def template_of(workflow: Json, pod: Json) -> str:
    """The name of the template that made the pod, or "" if the Workflow does not hold it."""
    return str(at(nodes_of(workflow).get(node_id_of(pod)), "templateName") or "")


def patches_resources(manifest: Json, template: str) -> bool:
    """Whether a `podSpecPatch` may overwrite the sizes that the template states."""
    own = [each for _, each in select(manifest, "spec.templates.*") if each.get("name") == template]
    holders = [manifest.get("spec"), at(manifest, "spec.templateDefaults"), *own]
    return any("resources" in str(at(holder, "podSpecPatch")) for holder in holders)


def deciding_ids(workflow: Json) -> list[str]:
    """The ids of the innermost nodes whose failure has failed the Workflow."""
    nodes, name = nodes_of(workflow), workflow["metadata"]["name"]
    if not nodes:
        return _NAMED_CHILD.findall(at(workflow, "status.message") or "")
    handlers = [id_ for id_, node in nodes.items() if node.get("name") == f"{name}.onExit"]
    top = [id_ for id_ in (name, *handlers) if at(nodes.get(id_), "phase") in _FAILED]
    return list(_innermost(workflow, top[0])) if top else []


def failure_message(workflow: Json) -> str:
    """The Workflow's message. A DAG gives none, and then it is that of the task that failed."""
    nodes = nodes_of(workflow)
    inner = (at(nodes[id_], "message") for id_ in (deciding_ids(workflow) if nodes else ()))
    return str(at(workflow, "status.message") or next(filter(None, inner), ""))


def _innermost(workflow: Json, id_: str) -> Iterator[str]:
    nodes = nodes_of(workflow)
    node = nodes[id_]
    named = _NAMED_CHILD.search(node.get("message") or "")
    if node.get("type") == "Pod":  # The containers of a containerSet are nodes within it.
        inner = []
    elif named and named[1] in nodes and named[1] != id_:
        inner = [named[1]]
    elif node.get("type") == "Retry":
        # The tries come first among the children, and the steps that follow come after them.
        tries = (c for c in node.get("children") or () if _is_try(nodes.get(c), node))
        inner = list(tries)[-1:]
    else:
        # A DAG names no child. It fails for each of its tasks that failed and was not tolerated.
        inner = [
            child
            for child, each in nodes.items()
            if each.get("boundaryID") == id_ and each.get("phase") in _FAILED
            if each.get("type") not in ("StepGroup", "TaskGroup")
            if not _TRY.search(each.get("name", "")) and not _is_hook(each)
            if not _is_tolerated(workflow, node, each)
        ]
    if not inner:
        yield id_
    for child in inner:
        yield from _innermost(workflow, child)


def _is_try(child: Json, retry: Json) -> bool:
    return str(at(child, "name")).startswith(f"{retry.get('name')}(")


def _is_hook(node: Json) -> bool:
    return bool(at(node, "nodeFlag.hooked"))


def _followers(nodes: dict[str, Json], dag: Json, task: Json) -> Iterator[Json]:
    """The tasks straight after one. They hang from its last try, or its innermost pods."""
    pending, met = [task], set()
    for parent in pending:
        for id_ in parent.get("children") or ():
            if id_ in met or (child := nodes.get(id_)) is None or _is_hook(child):
                continue
            met.add(id_)
            if child.get("boundaryID") == dag.get("id") and not _is_try(child, parent):
                yield child
            else:
                pending.append(child)


def _is_tolerated(workflow: Json, dag: Json, node: Json) -> bool:
    """Whether a DAG went on after a task had failed, as with `continueOn` or `depends`."""
    followers = _followers(nodes_of(workflow), dag, node)
    if any(each.get("phase") not in ("Omitted", "Skipped") for each in followers):
        return True
    name = str(node.get("displayName")).partition("(")[0]
    return any(
        task.get("name") == name and at(task, f"continueOn.{node['phase'].lower()}")
        for _, template in select(workflow, "spec.templates.*")
        if template.get("name") == dag.get("templateName")
        for _, task in select(template, "dag.tasks.*")
    )

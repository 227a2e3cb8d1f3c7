"""Tells which of Argo's templates a document defines, and which it refers to.

A client uses this to choose the templates that travel with a pipeline, and the compiler to find
them.
"""

from collections.abc import Iterator
from typing import Final, NamedTuple

from refloat.documents.yaml_tree import Mapping, Scalar, Sequence, Tree

TEMPLATE_KINDS: Final = ("WorkflowTemplate", "ClusterWorkflowTemplate")
_REFERENCES: Final = ("templateRef", "workflowTemplateRef")


class TemplateName(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


def defined_by(document: Tree) -> TemplateName | None:
    kind = _text(document, "kind")
    return (
        TemplateName(kind, _text(document, "metadata", "name")) if kind in TEMPLATE_KINDS else None
    )


def named_by(reference: Tree) -> TemplateName:
    """The template that a `templateRef` or a `workflowTemplateRef` stands for."""
    is_cluster_wide = _text(reference, "clusterScope").lower() in ("true", "yes", "on")
    return TemplateName(TEMPLATE_KINDS[is_cluster_wide], _text(reference, "name"))


def references_in(tree: Tree) -> Iterator[TemplateName]:
    """Every reference at any depth, since a Workflow may be a part of another pipeline."""
    if isinstance(tree, Sequence):
        for item in tree.items:
            yield from references_in(item)
    elif isinstance(tree, Mapping):
        for key, value in tree.entries.items():
            yield from [named_by(value)] if key in _REFERENCES else references_in(value)


def _text(tree: Tree | None, *keys: str) -> str:
    for key in keys:
        tree = tree.entries.get(key) if isinstance(tree, Mapping) else None
    return tree.text if isinstance(tree, Scalar) else ""

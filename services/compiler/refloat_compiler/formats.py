"""The formats that Refloat reads: how each is recognised, and which front end compiles it.

A new format needs a folder in `frontends` and an entry in `FORMATS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from refloat.documents import yaml_tree
from refloat.documents.fields import Place
from refloat_compiler.frontends.argo.pipeline import compile_argo, is_argo
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.flyte.pipeline import compile_flyte, is_flyte
from refloat_compiler.frontends.katib.pipeline import compile_katib, is_katib
from refloat_compiler.frontends.kfp.pipeline import compile_kfp, is_kfp
from refloat_compiler.frontends.native.pipeline import compile_native, is_native


@dataclass(frozen=True)
class Format:
    """Both functions get all the YAML documents of one file, of which the first is a mapping."""

    name: str
    recognises: Callable[[list[Place]], bool]
    compile: Callable[[list[Place], Source], Interface]
    """The front end. It calls `source.declare`, and adds a graph named `source.graph`."""


FORMATS: Final = (
    Format("Flyte", is_flyte, compile_flyte),
    Format("KFP", is_kfp, compile_kfp),
    # Katib comes before Argo, because an Experiment's file may also hold WorkflowTemplates.
    Format("Katib", is_katib, compile_katib),
    Format("Argo", is_argo, compile_argo),
    # The native format comes last, because it takes every mapping that is no Kubernetes object.
    Format("native", is_native, compile_native),
)
"""The first entry that recognises a file compiles it."""
_WHAT_A_PIPELINE_IS: Final = (
    "A pipeline is YAML or JSON: a mapping with `tasks`, or one of KFP, Argo or Katib. "
    "For Flyte, run its .py file."
)


def detect_format(documents: list[Place]) -> Format:
    """The format of a file. Raises Unreadable if the file is no pipeline."""
    if not documents:
        raise yaml_tree.Unreadable(1, "the source is empty", _WHAT_A_PIPELINE_IS)
    if not documents[0].is_mapping:
        raise yaml_tree.Unreadable(documents[0].line, "this is not a pipeline", _WHAT_A_PIPELINE_IS)
    for candidate in FORMATS:
        if candidate.recognises(documents):
            return candidate
    kind = documents[0].entries()["kind"]  # Only a Kubernetes object is left.
    raise yaml_tree.Unreadable(
        kind.line,
        f"a Kubernetes {kind.text()} is not a pipeline format that Refloat reads",
        "Make it a task's `resource`.",
        "kind",
    )

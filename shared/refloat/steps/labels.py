"""`refloat.label` and `refloat.previous`, with which a run is marked and later found again."""

from __future__ import annotations

import sys

from refloat.steps.decorators import graph
from refloat.steps.errors import Fatal, Mistake

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from refloat.steps.interfaces import Recorder


def label(**labels: Any) -> None:
    """Give the run labels when it ends. A value may be a parameter, or the result of a task.

    If that task was skipped or has failed, the run does not get the label.
    """
    if tracing := _tracing("label"):
        tracing.add_labels(labels)


def previous(**labels: Any) -> Any:
    """The latest earlier run of this pipeline that has these labels, or None if there is none.

    It is a dict of that run's `run_id` and `outputs`. In a plain call it is None.
    """
    tracing = _tracing("previous")
    return tracing.add_previous(labels) if tracing else None


def _tracing(name: str) -> Recorder | None:
    if "refloat.steps.runner" not in sys.modules:
        return graph.get()
    if graph.get():
        fix = "Call it in a pipeline around this one, which is not dynamic."
        raise Mistake(f"a dynamic pipeline cannot call refloat.{name}", fix)
    raise Fatal(f"a step cannot call refloat.{name}. Call it in the pipeline.")

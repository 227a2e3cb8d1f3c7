"""`refloat.approval` and `refloat.sleep`, which make a pipeline wait. `ordering.py` places them."""

from __future__ import annotations

import sys

from refloat.steps.decorators import graph
from refloat.steps.errors import Fatal, Mistake, type_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from datetime import timedelta
    from typing import Any

_TYPES = {str: "str", int: "int", float: "float", bool: "bool", list: "list", dict: "map"}


def approval(
    message: str = "",
    *,
    inputs: Mapping[str, Any] | None = None,
    approvers: str | list[str] | None = None,
    timeout: str | float | timedelta | None = None,
    after: object = None,
    name: str = "approval",
) -> Any:
    """Wait for a person. Every step that the pipeline calls later runs only once they approve.

    It is asked when the steps that were called earlier have ended, or only those of `after`. The
    result has each of the `inputs`, which are given by their types, and `by`. With `approvers`,
    such as "group:leads", only they may answer.
    """
    if (tracing := graph.get()) is None:
        fix = "Start the pipeline with refloat.run. In a test, replace refloat.approval."
        raise Fatal(_in_a_step("approval") or f"nobody can approve a plain call. {fix}")
    if not isinstance(inputs, dict | None) or not all(type(key) is str for key in inputs or ()):
        raise Mistake("`inputs` is a dict of names and types", 'Write inputs={"title": str}.')
    questions = {key: _question(each) for key, each in (inputs or {}).items()}
    return tracing.add_approval(name, message, questions, approvers, timeout, after)


def sleep(duration: str | float | timedelta, *, after: object = None, name: str = "sleep") -> None:
    """Wait between the steps that the pipeline has called, or those of `after`, and all later ones.

    In a plain call it returns at once, so that a test need not wait.
    """
    if tracing := graph.get():
        tracing.add_sleep(name, duration, after)
    elif mistake := _in_a_step("sleep"):
        raise Fatal(mistake)


def _in_a_step(name: str) -> str | None:
    if "refloat.steps.runner" not in sys.modules:
        return None
    return f"a step cannot call refloat.{name}. Call it in the pipeline, between two tasks."


def _question(given: Any) -> Any:
    """An input as the native format has it. The compiler checks the rest."""
    if type(given) is dict:
        return {key: _question(each) if key == "type" else each for key, each in given.items()}
    if type(given) is str:
        return given
    if not (isinstance(given, type) and given in _TYPES):
        what = given.__name__ if isinstance(given, type) else f"a {type_name(given)}"
        fix = 'Give str, int, float, bool, list or dict, or {"type": int, "default": 1}.'
        raise Mistake(f"an approval's input cannot be {what}", fix)
    return _TYPES[given]

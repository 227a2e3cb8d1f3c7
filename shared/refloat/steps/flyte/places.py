"""Finds the user's line for what flytekit has made, which flytekit itself does not record."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from typing import Any

from flytekit import LaunchPlan
from flytekit.core import condition
from flytekit.core.base_task import Task
from flytekit.core.node import Node
from flytekit.core.workflow import WorkflowBase

from refloat.steps.errors import is_users

Place = tuple[str, int]


@functools.cache
def watch() -> None:
    """From now on, record where each entity and node is made, and the cases of each conditional.

    What flytekit keeps of a condition has lost the attributes that it reads, as in `result.loss`.
    """
    for kind in (Node, Task, WorkflowBase, LaunchPlan):
        kind.__init__ = _recording(kind.__init__)
    to_branch_node = condition.to_branch_node

    def with_cases(name: str, section: Any) -> Any:
        branch, promises = to_branch_node(name, section)
        branch.refloat_cases = section.cases
        return branch, promises

    condition.to_branch_node = with_cases


def _recording(initialise: Any) -> Any:
    @functools.wraps(initialise)
    def recording(self: Any, *args: Any, **kwargs: Any) -> None:
        frame: Any = sys._getframe(1)
        while frame and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        self.refloat_place = frame and (frame.f_code.co_filename, frame.f_lineno)
        initialise(self, *args, **kwargs)

    return recording


def place_of(made: Any) -> Place:
    return getattr(made, "refloat_place", None) or ("", 0)


def find_text(text: str, near: Place) -> Place:
    """Where a string is written: as near to `near` as can be, or else in any module of the user."""
    modules = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    for file in (near[0], *(each for each in modules if each and is_users(each))):
        if lines := _strings(file).get(text):
            return file, min(lines, key=lambda line: abs(line - near[1]))
    return near


def calls_in(function: Any, name: str) -> list[tuple[ast.Call, str]]:
    """Each call of something of that name in a function's text, with the function's file."""
    code = inspect.unwrap(function).__code__
    last = max(line or 0 for _, _, line in code.co_lines())
    return [
        (each, code.co_filename)
        for each in ast.walk(_tree(code.co_filename))
        if isinstance(each, ast.Call)
        and code.co_firstlineno <= each.lineno <= last
        and ast.unparse(each.func).rpartition(".")[2] == name
    ]


@functools.cache
def _strings(file: str) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for each in ast.walk(_tree(file)):
        if isinstance(each, ast.Constant) and isinstance(each.value, str):
            found.setdefault(each.value, []).append(each.lineno)
    return found


@functools.cache
def _tree(file: str) -> ast.Module:
    try:
        with open(file, "rb") as stream:
            return ast.parse(stream.read())
    except (OSError, SyntaxError, ValueError):  # A module need not be made from a text file.
        return ast.Module([], [])

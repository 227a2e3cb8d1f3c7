"""Makes a module that a step can import out of a script that is starting a run.

A step must not start the run again, or parse the script's arguments. So the statements that drive
the script are left out: its `if __name__ == "__main__"` block, those that use a client or the
command line, those that need what such a statement made, and all that have not run yet. Lines keep
their numbers. If a step needs a name that one of them set, it gets the value that the name has now.
"""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple

from refloat.steps.changes import Change, changes_in
from refloat.steps.decorators import definition_of
from refloat.steps.notebooks import Definitions, global_names

_DRIVING = re.compile(r"\.parse(_known)?_args\(|\bsys\.argv\b|(?<![\w.])input\(")


class Importable(NamedTuple):
    text: str
    changes: list[Change]
    """What the statements that are left out have changed in other modules."""
    is_as_saved: bool
    """Whether importing the file gives the same steps and pipelines."""


def importable(
    source: str, line: int, variables: dict[str, Any], needed: set[str], earlier: list[Change]
) -> Importable:
    """`line` is where the script is now, and `needed` are the names that its steps start from.

    `earlier` is what the functions that it is in have changed.
    """
    lines, drivers = re.split(r"\r\n|\r|\n", source), _driver_names(variables)
    left_out: set[str] = set()
    """The names that the statements which are left out may have set or changed."""
    kept: dict[str, set[str]] = {}
    """For each name that a kept statement sets, the names that those statements use."""
    changes = list(earlier)
    for node in ast.parse(source).body:
        text = ast.unparse(node)
        at_once, later = global_names(text)
        stored = _stored(node)
        is_definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        executed = set(at_once) if is_definition else _closure(set(at_once), kept)
        drives = _DRIVING.search(text) or any(re.search(each, text) for each in drivers)
        if (
            (node.end_lineno or 0) >= line
            or _is_main_guard(node)
            or (drives and not is_definition)
            or executed & (left_out | {"<drives>"})
        ):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            lines[first - 1 : node.end_lineno] = [""] * ((node.end_lineno or first) - first + 1)
            if first <= line:
                changes += changes_in([node], variables)
                reached = (each for name in executed for each in kept.get(name, ()))
                left_out |= stored | {each[1:] for each in reached if each[0] == "="}
                left_out |= _changed_data(changes, variables)
            continue
        uses = {*at_once, *later, *(["<drives>"] if drives else [])}
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            changed = _changed_data(changes_in(node.body, variables), variables)
            uses |= {f"={name}" for name in changed}
        for name in stored:
            kept.setdefault(name, set()).update(uses)
    own = [each for each in changes if each.module == variables["__name__"]]
    definitions = Definitions(variables, kept.keys() - left_out)
    for name in sorted((reached_names := _closure(needed, kept)) & left_out):
        definitions.add(name)
    definitions.add_class_changes([each for each in own if each.name in reached_names])
    drawing = _closure({name for name, each in variables.items() if definition_of(each)}, kept)
    others = [each for each in changes if each not in own]
    is_changed = others or drawing & (left_out | {each.name for each in own})
    return Importable("\n".join([*lines, *definitions.statements]), others, not is_changed)


def _changed_data(changes: list[Change], variables: dict[str, Any]) -> set[str]:
    """The script's own variables among the changes. A class is kept, and changed again."""
    names = (each.name for each in changes if each.module == variables["__name__"])
    return {name for name in names if not isinstance(variables.get(name), type)}


def _driver_names(variables: dict[str, Any]) -> list[str]:
    """Patterns for the ways in which this script can call `refloat.run` or make a client."""
    found = []
    for name, value in variables.items():
        if type(value) is type(re) and value.__name__ == "refloat":
            found.append(rf"\b{name}\.(run|Client|BlockingClient)\(")
        elif callable(value) and str(getattr(value, "__module__", "")).startswith(
            ("refloat.client", "refloat.steps.starting")
        ):
            found.append(rf"(?<![\w.]){name}\(")
    return found


def _is_main_guard(node: ast.stmt) -> bool:
    test = ast.unparse(node.test) if isinstance(node, ast.If) and not node.orelse else ""
    return test in ("__name__ == '__main__'", "'__main__' == __name__")


def _closure(names: set[str], uses: dict[str, set[str]]) -> set[str]:
    found, pending = set(names), list(names)
    for name in pending:
        pending += (new := uses.get(name, set()) - found)
        found |= new
    return found


def _stored(node: ast.AST) -> set[str]:
    """The module's names that a statement binds."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    children = () if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
    return {name for child in children for name in _stored(child)}

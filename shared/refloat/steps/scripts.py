"""Makes a module that a step can import out of a script that is starting a run.

A step must not start the run again, or parse the script's arguments. So the statements that drive
the script are left out: its `if __name__ == "__main__"` block, those that use a client or the
command line, those that need what such a statement made, and all that have not run yet. Lines keep
their numbers. If a step needs a name that one of them set, it gets the value that the name has now.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from refloat.steps.notebooks import Definitions, global_names

_DRIVING = re.compile(r"\.parse(_known)?_args\(|\bsys\.argv\b|(?<![\w.])input\(")


def importable(
    source: str, line: int, variables: dict[str, Any], needed: set[str]
) -> tuple[str, str]:
    """What is kept of the script, and the definitions to add to that.

    `line` is where the script is now, and `needed` are the names that its steps start from.
    """
    lines, drivers = re.split(r"\r\n|\r|\n", source), _driver_names(variables)
    left_out: set[str] = set()
    """The names that the statements which are left out may have set or changed."""
    kept: dict[str, set[str]] = {}
    """For each name that a kept statement sets, the names that those statements use."""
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
                changed = _changed(node, variables)
                for name in _closure(set(at_once), kept):
                    changed |= {each[1:] for each in kept.get(name, ()) if each[0] == "="}
                left_out |= stored | changed
            continue
        uses = {*at_once, *later, *(["<drives>"] if drives else [])}
        if is_definition:
            assigned = (
                n for each in ast.walk(node) if isinstance(each, ast.Global) for n in each.names
            )
            uses |= {f"={name}" for name in (*assigned, *_changed(node, variables) & set(later))}
        for name in stored:
            kept.setdefault(name, set()).update(uses)
    definitions = Definitions(variables, kept.keys() - left_out)
    for name in sorted(_closure(needed, kept) & left_out):
        definitions.add(name)
    return "\n".join(lines), "\n".join(definitions.statements)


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


def _changed(node: ast.AST, variables: dict[str, Any]) -> set[str]:
    """The variables that a statement may change in place, by an assignment or a method."""
    found = set()
    for each in ast.walk(node):
        is_store = isinstance(getattr(each, "ctx", None), ast.Store | ast.Del)
        target = each.func if isinstance(each, ast.Call) else each if is_store else None
        while isinstance(target, ast.Attribute | ast.Subscript):
            if isinstance(target := target.value, ast.Name):
                value = variables.get(target.id, "")
                is_container = isinstance(value, dict | list | set)
                if is_container or (
                    is_store and not callable(value) and type(value) is not type(re)
                ):
                    found.add(target.id)
    return found

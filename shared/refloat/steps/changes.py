"""Finds the variables that some code changes in place, of those that a step gets by an import.

A step imports the user's modules afresh. It would not see `config.RATE = 2` in the script or the
cell that starts the run, and would quietly compute with the old value. So such a change is carried
to the step, or the run is refused.

Names in the source are looked up among the objects as they are now. Calls are followed only where
their result is discarded, because a function that returns something may merely fill a cache.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from refloat.steps.decorators import definition_of
from refloat.steps.errors import is_users

ANY = "*"
"""Stands for an attribute whose name the source does not show."""
_CHANGING = re.compile(
    r"(update|merge|set|setattr|setdefault|override|load|read|append|extend|insert|add|pop|clear"
    r"|remove|discard|sort|reverse|fit|shuffle|register)(_|$)"
)
_UNCHANGING = (str, bytes, int, float, bool, tuple, frozenset, type(None))
_DEPTH = 4
_ABSENT = object()


class Change(NamedTuple):
    module: str
    name: str
    """The module's variable, or `ANY`."""
    attribute: str
    """The first attribute below that variable, or `ANY`."""
    line: int


def changes_in(nodes: Iterable[ast.AST], variables: Mapping[str, Any]) -> list[Change]:
    """What the statements change when they run. `variables` has the names that they can use."""
    written = [each for node in nodes for each in _written(node, variables, 0)]
    modules = [each for each in list(sys.modules.values()) if _is_own(each)] if written else []
    found = []
    for owner, attribute, line in written:
        if _is_own(owner):
            found.append(Change(owner.__name__, attribute, ANY, line))
        elif not isinstance(owner, ModuleType) and type(owner) not in _UNCHANGING:
            holders = ((m, n) for m in modules for n, v in list(vars(m).items()) if v is owner)
            found += (Change(module.__name__, name, attribute, line) for module, name in holders)
    return list(dict.fromkeys(found))


def body_of(function: Any) -> list[ast.stmt]:
    """The statements of a function or of its code, with their lines in the file, if it has one."""
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError, TypeError):
        return []
    node = ast.increment_lineno(tree, max(first, 1) - 1).body[0]
    return node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []


def _is_own(value: object) -> bool:
    if type(value) is not ModuleType:
        return False
    file = vars(value).get("__file__")
    return value.__name__ == "__main__" or (isinstance(file, str) and is_users(file))


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _executed(child)


def _written(
    statement: ast.AST, variables: Mapping[str, Any], depth: int
) -> Iterator[tuple[Any, str, int]]:
    """Each object that is changed, with the attribute and the line."""
    for node in _executed(statement):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                found = _owners(_path(node.value, variables), node.attr)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                found = _owners(_path(node.value, variables), ANY)
            case ast.Global(names=names):
                found = [(sys.modules.get(variables.get("__name__", "")), name) for name in names]
            case ast.Expr(value=ast.Call() as call):
                found = _changed_by(call, variables, depth)
            case _:
                continue
        yield from ((owner, attribute, node.lineno) for owner, attribute in found)


def _changed_by(call: ast.Call, variables: Mapping[str, Any], depth: int) -> list[tuple[Any, str]]:
    function = _value(call.func, variables)
    if definition_of(function):
        return []
    receiver = _path(call.func.value, variables) if isinstance(call.func, ast.Attribute) else []
    inner = getattr(function, "__func__", function) if type(function) is classmethod else function
    if type(inner) is FunctionType and is_users(inner.__code__.co_filename):
        # A step can do without the set-up of its caller's logging.
        if depth == _DEPTH or "logg" in inner.__name__:
            return []
        is_method = receiver and not isinstance(receiver[-1][0], ModuleType)
        given = [receiver[-1][0]] if is_method else []
        given += (_value(each, variables) for each in call.args)
        code = (inner := inspect.unwrap(inner)).__code__
        names = inner.__globals__ | dict.fromkeys(code.co_varnames, _ABSENT)
        names |= dict(zip(code.co_varnames[: code.co_argcount], given, strict=False))
        names |= {each.arg: _value(each.value, variables) for each in call.keywords if each.arg}
        return [each[:2] for node in body_of(inner) for each in _written(node, names, depth + 1)]
    if not _CHANGING.match(getattr(call.func, "attr", None) or getattr(call.func, "id", "")):
        return []
    # `setattr(config, …)` and `OmegaConf.update(config, …)` change their first argument.
    if not receiver or isinstance(receiver[-1][0], ModuleType | type):
        receiver = _path(call.args[0], variables) if call.args else []
    return _owners(receiver, ANY)


def _path(node: ast.expr, variables: Mapping[str, Any]) -> list[tuple[Any, str]]:
    """The objects that `a.b[0].c` goes through, each with the attribute that leads to it."""
    match node:
        case ast.Name(id=name):
            return [(variables.get(name, _ABSENT), name)]
        case ast.Attribute(value=before, attr=name) if path := _path(before, variables):
            # No code of the user's must run here, as a property's would.
            return [*path, (inspect.getattr_static(path[-1][0], name, _ABSENT), name)]
        case ast.Subscript(value=before) | ast.Call(ast.Name(id="vars"), args=[before]):
            return [*_path(before, variables), (_ABSENT, ANY)]
    return []


def _value(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    return path[-1][0] if (path := _path(node, variables)) else _ABSENT


def _owners(path: list[tuple[Any, str]], last: str) -> list[tuple[Any, str]]:
    """Each object on a path with the attribute that follows it, but for packages on the way."""
    following = [*path[1:], (None, last)]
    return [
        (owner, ANY if name == "__dict__" else name)
        for (owner, _), (value, name) in zip(path, following, strict=False)
        if owner is not _ABSENT and not isinstance(value, ModuleType)
    ]

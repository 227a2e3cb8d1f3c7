"""Finds in a Python component's source two things that the IR does not say.

They are which input artifacts the function never opens, and which outputs may be None. The source
is parsed and never run. In doubt, each answer is the one that cannot give a wrong result unnoticed:
an input that may be opened is fetched, and an output must have a value unless its annotation allows
None.
"""

import ast
from collections.abc import Collection, Iterator
from typing import Final

from refloat.common.python_syntax import parse_python

_WITHOUT_DATA: Final = ("uri", "metadata", "name", "framework")
"""The attributes of an artifact that do not lead to its files."""
_DYNAMIC_LOOKUPS: Final = {"locals", "vars", "eval", "exec"}
"""Built-ins through which a function could use an input without naming it."""


def find_function(words: list[str]) -> ast.FunctionDef | None:
    """The component's function. None if its source is in the image, or cannot be parsed here."""
    if "--function_to_execute" not in words[:-1]:
        return None
    name = words[words.index("--function_to_execute") + 1]
    for word in (word for word in words if f"def {name}(" in word):
        try:
            module = parse_python(word)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        for statement in reversed(module.body):
            if isinstance(statement, ast.FunctionDef) and statement.name == name:
                return statement
    return None


def never_opened(function: ast.FunctionDef, inputs: Collection[str]) -> set[str]:
    """The input artifacts of which the function uses no more than the URI and the metadata."""
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    uses: dict[str, list[ast.AST]] = {}
    for node in parents:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            uses.setdefault(node.id, []).append(node)

    if uses.keys() & _DYNAMIC_LOOKUPS:
        return set()

    def may_open(name: str) -> bool:
        pending, followed = list(uses.get(name, ())), {name}
        while pending:
            use = pending.pop()
            match parents[use]:
                case ast.Attribute(attr=attribute) if attribute in _WITHOUT_DATA:
                    pass
                case ast.If() | ast.Assert() | ast.Compare() | ast.UnaryOp() | ast.Expr():
                    pass
                case ast.Call(func=ast.Name(id="len")):
                    pass
                case ast.Subscript() | ast.BoolOp() | ast.IfExp() as holder:
                    pending.append(holder)
                case (
                    ast.For(target=ast.Name(id=alias))
                    | ast.comprehension(target=ast.Name(id=alias))
                    | ast.Assign(targets=[ast.Name(id=alias)])
                ):
                    pending += () if alias in followed else uses.get(alias, ())
                    followed.add(alias)
                case ast.Return() as statement if (
                    _enclosing_function(statement, parents) is function
                ):
                    # Returning an artifact passes it on as an output, without opening it.
                    pass
                case _:
                    return True
        return False

    as_paths = {
        argument.arg
        for argument in (*function.args.args, *function.args.kwonlyargs)
        if isinstance(argument.annotation, ast.Call)  # InputPath(…) gives the path as text.
    }
    return {name for name in inputs if name not in as_paths and not may_open(name)}


def nullable_outputs(function: ast.FunctionDef) -> set[str]:
    """The outputs whose annotation allows None."""
    return {name for name, annotation in _returned(function.returns) if _allows_none(annotation)}


def _enclosing_function(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    while not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        node = parents[node]
    return node


def _returned(annotation: ast.expr | None) -> Iterator[tuple[str, ast.expr]]:
    """Each output that the function returns. Several are written as a call of NamedTuple."""
    if isinstance(annotation, ast.Call):
        yield from ((field.arg or "", field.value) for field in annotation.keywords)
        for node in (node for argument in annotation.args for node in ast.walk(argument)):
            match node:
                case ast.Tuple(elts=[ast.Constant(value=str(name)), kind]):
                    yield name, kind
    elif annotation is not None:
        yield "Output", annotation


def _allows_none(annotation: ast.expr) -> bool:
    match annotation:
        case ast.Subscript(value=ast.Name(id="Optional") | ast.Attribute(attr="Optional")):
            return True
        case ast.Subscript(
            value=ast.Name(id="Union") | ast.Attribute(attr="Union"), slice=ast.Tuple(elts=options)
        ):
            return any(map(_is_none, options))
        case ast.BinOp(left=left, right=right):
            return _is_none(left) or _is_none(right)
    return False


def _is_none(annotation: ast.expr) -> bool:
    return isinstance(annotation, ast.Constant) and annotation.value is None

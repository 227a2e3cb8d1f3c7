"""A value that is not there yet: a pipeline's parameter, or the result of a task.

It holds the expression that will give the value. Python would quietly take any object for true, and
compare or print it, and the graph would then be wrong. So each such use raises an error instead.
"""

from __future__ import annotations

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NoReturn

from refloat.steps.changes import body_of
from refloat.steps.decorators import definition_of
from refloat.steps.errors import Mistake, is_users, suggest

_DYNAMIC = "or use @refloat.pipeline(dynamic=True), whose function gets real values"
_IN_A_TASK = f"Do that inside a task, {_DYNAMIC}."
_CONDITION = f"Give a task .options(when=…), {_DYNAMIC}."
NOT_THERE = ", which is not there yet>"
"""The end of a future's `repr`, which debuggers need, and which so cannot be refused."""


class Future:
    """Its own attributes begin with an underscore, and all others select from the value."""

    def __init__(
        self, expression: str, label: str, graph: object, node: str = "", length: int = 0
    ) -> None:
        self._expression, self._label = expression, label
        self._graph = graph
        """The graph in which the expression can be evaluated. None stands for any."""
        self._node = node
        """The node of that graph that makes the value."""
        self._length = length
        """The number of items, if the value is annotated as a tuple."""
        self._keys: list[str] = []
        """What can be selected from it, if that is known."""

    def __repr__(self) -> str:
        return f"<{self._label}{NOT_THERE}"

    def _select(self, function: str, key: str | int, label: str) -> Future:
        if self._keys and key not in self._keys:
            raise Mistake(f"{self._label} has no {key!r}", suggest(str(key), self._keys, "names"))
        expression = f"{self._expression}.{function}({json.dumps(key, ensure_ascii=False)})"
        return Future(expression, label, self._graph, self._node)

    def __getattr__(self, name: str) -> Future:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._select("getattr", name, f"{self._label}.{name}")

    def __getitem__(self, key: object) -> Future:
        if type(key) is not str and type(key) is not int:
            refuse(self, f"[{key!r}]", f"Select by a fixed name or number. {_IN_A_TASK}")
        return self._select("getitem", key, f"{self._label}[{key!r}]")

    def __iter__(self) -> Iterator[Future]:
        if not self._length:
            fix = (
                "To loop over it, call a task's `.map`. To unpack it, annotate the task's result "
                f"as tuple[…, …]. Otherwise select from it, {_DYNAMIC}."
            )
            refuse(self, "`for`, or unpacking", fix)
        return (self[index] for index in range(self._length))

    def __bool__(self) -> NoReturn:
        refuse(self, "`if`", _CONDITION)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            refuse(self, "an assignment", _IN_A_TASK)
        object.__setattr__(self, name, value)


def refuse(future: Future, use: str, fix: str, place: tuple[str, int] | None = None) -> NoReturn:
    raise Mistake(f"{future._label} is not there yet, so {use} cannot use it", fix, place)


def _refusing(use: str) -> Callable[..., NoReturn]:
    return lambda self, *_, **__: refuse(self, use, _IN_A_TASK)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
for _use, _methods in {
    "a comparison": "eq ne lt le gt ge contains",
    "arithmetic": f"{_OPERATORS} r{_OPERATORS.replace(' ', ' r')} neg pos abs invert round",
    "a conversion": "int float complex index bytes fspath array",
    "text": "str format",
    "len()": "len",
    "a call": "call",
    "an assignment": "setitem delitem delattr",
    "a set or a dict's key": "hash",
    "an object other than a list or a dict": "reduce_ex",
}.items():
    for _method in _methods.split():
        setattr(Future, f"__{_method}__", _refusing(_use))


def tuple_length(function: Callable[..., Any]) -> int:
    """How many items the function's result has by its annotation, or 0 if that does not say."""
    annotation = inspect.signature(function).return_annotation
    if isinstance(annotation, str):
        tree = ast.parse(annotation, mode="eval").body
        if isinstance(tree, ast.Subscript) and re.search("[tT]uple$", ast.unparse(tree.value)):
            items = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
            return 0 if ast.unparse(items[-1]) == "..." else len(items)
        annotation = getattr(inspect.unwrap(function), "__globals__", {}).get(annotation)
    if getattr(annotation, "__origin__", None) is tuple:
        return 0 if ... in annotation.__args__ else len(annotation.__args__)
    return len(getattr(annotation, "_fields", ()))


def check_type_tests(function: Any, arguments: dict[str, Any], depth: int = 0) -> None:
    """Refuse `is` and `isinstance` on a future. Python lets no object intercept those two."""
    nodes = [node for statement in body_of(function) for node in ast.walk(statement)]
    inner = inspect.unwrap(function)
    futures = {name: each for name, each in arguments.items() if type(each) is Future}
    stored = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id=called))):
                definition = definition_of(inner.__globals__.get(called))
                if definition and not definition.is_pipeline and stored.count(name) == 1:
                    futures[name] = Future("", f"the result of {called}", None)
    for node in nodes:
        match node:
            case ast.Compare(left=ast.Name(id=name), ops=[ast.Is() | ast.IsNot()]):
                use = "`is`"
            case ast.Call(func=ast.Name(id="isinstance"), args=[ast.Name(id=name), _]):
                use = "isinstance()"
            case ast.Call(func=ast.Name(id=called)) if depth < 4:
                _check_helper(inner.__globals__.get(called), node, futures, depth)
                continue
            case _:
                continue
        if name in futures:
            place = inner.__code__.co_filename, node.lineno
            refuse(futures[name], use, _IN_A_TASK, place)


def _check_helper(helper: Any, call: ast.Call, futures: dict[str, Future], depth: int) -> None:
    if type(helper) is FunctionType and is_users(helper.__code__.co_filename):
        names = helper.__code__.co_varnames[: helper.__code__.co_argcount]
        given = dict(zip(names, call.args, strict=False)) | {
            k.arg: k.value for k in call.keywords if k.arg
        }
        passed = {name: futures.get(getattr(each, "id", "")) for name, each in given.items()}
        if any(each is not None for each in passed.values()):
            check_type_tests(helper, passed, depth + 1)

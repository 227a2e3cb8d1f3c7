"""Turns a CEL tree into nested closures, each of which takes the variables and returns a value.

Without macros an expression does a fixed amount of work, and `Program` counts that while it builds
the closures. Macros such as `map` are CEL's only loops, and each charges the budget for its body
once for every element. So the closures themselves count nothing.
"""

from collections.abc import Callable, Iterable
from typing import Final, TypeAlias

from refloat.common.model import Json
from refloat.expressions.budget import spend
from refloat.expressions.cel import syntax
from refloat.expressions.cel.functions import FUNCTIONS
from refloat.expressions.cel.operators import (
    BINARY,
    TYPE_NAMES,
    CelError,
    index,
    keys_of,
    map_key,
    mismatch,
    negate,
    truth,
)

Variables: TypeAlias = dict[str, Json]
Closure: TypeAlias = Callable[[Variables], Json]
_Step: TypeAlias = Callable[[Json, Variables], Json]
"""One step of a path. It takes the value so far."""

_MACROS: Final = {
    "all": (2,), "exists": (2,), "exists_one": (2,), "existsOne": (2,), "filter": (2,),
    "map": (2, 3),
}  # fmt: skip
"""How many arguments each takes, counting its variable."""
_TYPES: Final = frozenset(TYPE_NAMES.values())
_IGNORED_ERROR: Final = 12
"""The operations that raising and catching an error cost."""
_MACRO_START: Final = 6


class Program:
    def __init__(self, tree: syntax.Tree) -> None:
        self.variables: set[str] = set()
        """The names that the expression reads, including the variables of its macros."""
        self.functions: set[str] = set()
        self._operations = 0
        self._closure = self._build(tree)

    def run(self, variables: Variables) -> Json:
        spend(self._operations)
        return self._closure(variables)

    def _build(self, tree: syntax.Tree) -> Closure:
        self._operations += 1
        match tree:
            case syntax.Literal(value):
                return lambda _: value
            case syntax.Name(name):
                self.variables.add(name)
                return lambda found: found[name] if name in found else _type_named(name)
            case syntax.ListOf():
                self._operations += 1
                items = [self._build(item) for item in tree.items]
                return lambda found: [item(found) for item in items]
            case syntax.MapOf():
                self._operations += 1 + len(tree.entries)
                entries = [(self._build(key), self._build(value)) for key, value in tree.entries]
                return lambda found: {map_key(key(found)): value(found) for key, value in entries}
            case syntax.Call("has", [syntax.Path(start, [*steps, syntax.Field(name)])]):
                owner = self._build(syntax.Path(start, steps))
                return lambda found: _has(owner(found), name)
            case syntax.Call(name, arguments):
                call, given = self._function(name, len(arguments)), [*map(self._build, arguments)]
                return lambda found: call(*[each(found) for each in given])
            case syntax.Path():
                return self._path(tree)
            case syntax.Unary():
                return self._unary(tree)
            case syntax.Binary():
                return self._binary(tree)
            case syntax.Conditional():
                return self._conditional(tree)

    def _function(self, name: str, count: int) -> Callable[..., Json]:
        """A wrong call fails only if it is reached, like any other error in CEL."""
        self.functions.add(name)
        function = FUNCTIONS.get(name)
        if function and count in function.arguments:
            self._operations += function.operations
            return function.call

        def fail(*arguments: Json) -> Json:
            if function is None:
                raise CelError(f"there is no function {name!r}")
            raise mismatch(f"{name}()", *arguments)

        return fail

    def _path(self, tree: syntax.Path) -> Closure:
        start, steps = self._build(tree.start), [self._step(step) for step in tree.steps]

        def follow(found: Variables) -> Json:
            value = start(found)
            for step in steps:
                value = step(value, found)
            return value

        return follow

    def _step(self, step: syntax.Field | syntax.Index | syntax.Call) -> _Step:
        self._operations += 2
        match step:
            case syntax.Field(field):
                return lambda value, _: index(value, field)
            case syntax.Index():
                key = self._build(step.key)
                return lambda value, found: index(value, key(found))
            case syntax.Call(name, [syntax.Name(variable), *bodies]) if len(
                bodies
            ) + 1 in _MACROS.get(name, ()):
                return self._macro(name, variable, bodies)
        call = self._function(step.name, len(step.arguments) + 1)
        given = [self._build(argument) for argument in step.arguments]
        return lambda value, found: call(value, *[each(found) for each in given])

    def _macro(self, name: str, variable: str, trees: list[syntax.Tree]) -> _Step:
        outside, self._operations = self._operations, 1
        bodies = [self._build(tree) for tree in trees]
        per_element, self._operations = self._operations, outside + _MACRO_START
        first, last = bodies[0], bodies[-1]

        def scopes(container: Json, found: Variables) -> Iterable[Variables]:
            """One scope, in which the variable is set to each element in turn."""
            scope = dict(found)
            for scope[variable] in keys_of(container) if type(container) is dict else container:
                spend(per_element)
                yield scope

        def run(container: Json, found: Variables) -> Json:
            if type(container) is not list and type(container) is not dict:
                raise mismatch(f"{name}()", container)
            each = scopes(container, found)
            if name == "map" and len(bodies) == 1:
                return [first(scope) for scope in each]
            if name in ("all", "exists"):
                return _decide(name, name == "exists", ((first, scope) for scope in each))
            kept = (scope for scope in each if truth(first(scope), name))
            if name == "map":
                return [last(scope) for scope in kept]
            elements = [scope[variable] for scope in kept]
            return elements if name == "filter" else len(elements) == 1

        return run

    def _unary(self, tree: syntax.Unary) -> Closure:
        operand, signs = self._build(tree.operand), tree.signs[::-1]
        self._operations += len(signs)

        def apply(found: Variables) -> Json:
            value = operand(found)
            for sign in signs:
                value = negate(value) if sign == "-" else not truth(value, "!")
            return value

        return apply

    def _binary(self, tree: syntax.Binary) -> Closure:
        first = self._build(tree.first)
        operands = [self._build(operand) for _, operand in tree.rest]
        self._operations += len(operands)
        if (sign := tree.rest[0][0]) in ("||", "&&"):
            self._operations += 2
            operands.insert(0, first)
            return lambda found: _decide(sign, sign == "||", [(each, found) for each in operands])
        rest = [(BINARY[sign], each) for (sign, _), each in zip(tree.rest, operands, strict=True)]

        def calculate(found: Variables) -> Json:
            value = first(found)
            for operate, operand in rest:
                value = operate(value, operand(found))
            return value

        return calculate

    def _conditional(self, tree: syntax.Conditional) -> Closure:
        cases = [(self._build(test), self._build(value)) for test, value in tree.cases]
        otherwise = self._build(tree.otherwise)

        def choose(found: Variables) -> Json:
            for test, value in cases:
                if truth(test(found), "?"):
                    return value(found)
            return otherwise(found)

        return choose


def _decide(what: str, deciding: bool, conditions: Iterable[tuple[Closure, Variables]]) -> bool:
    """Return `deciding` as soon as one condition has that value.

    CEL says that such a condition wins over an error in any other, whatever their order.
    """
    first_error = None
    for condition, found in conditions:
        try:
            if truth(condition(found), what) is deciding:
                return deciding
        except CelError as error:
            spend(_IGNORED_ERROR)
            first_error = first_error or error
    if first_error:
        raise first_error
    return not deciding


def _has(owner: Json, field: str) -> bool:
    if type(owner) is not dict:
        raise mismatch("has()", owner)
    return field in owner


def _type_named(name: str) -> str:
    """A type is represented by its name, so that `type(x) == list` compares two strings."""
    if name not in _TYPES:
        raise CelError(f"{name!r} is not defined")
    return name

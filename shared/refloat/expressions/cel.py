"""Evaluates CEL, the Common Expression Language, on JSON values.

This module wraps the `cel` library, which is written in Rust. It adds the functions `range`, `min`,
`max` and `sum`, and gives three guarantees that the library does not:

- Every failure is raised as `Invalid`, with a message for the user.
- The same inputs give the same result, including the order of a map's keys.
- An integer of more than 64 bits passes through with all its digits.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.values import check_json
from refloat.expressions import cel_macros

if TYPE_CHECKING:
    from cel.cel import Program

_ADDED_FUNCTIONS = {"range", "min", "max", "sum"}
_STANDARD_FUNCTIONS = """
    bool bytes contains double duration dyn endsWith getDate getDayOfMonth getDayOfWeek
    getDayOfYear getFullYear getHours getMilliseconds getMinutes getMonth getSeconds int matches
    size startsWith string timestamp uint
"""
FUNCTIONS = frozenset(_ADDED_FUNCTIONS | set(_STANDARD_FUNCTIONS.split()))
"""The names that an expression may call. The compiler checks expressions against them."""
_LONG_NUMBER = re.compile(r"[ \[-][0-9]{19}")
"""A quick test on JSON text for a number that may not fit in 64 bits, which takes 19 digits."""
_BOX_KEY = "refloat.integer"


class Missing(Invalid):
    """An expression read a key or an item that is not there."""


@lru_cache(maxsize=4096)
def parse(source: str) -> "Program":
    """Compile an expression, or raise Invalid with the position of its syntax error."""
    import cel  # The import takes a third of a second, and plain references do not need it.

    try:
        return cel.compile(source)
    except ValueError as error:
        found = re.search(
            r"<input>:\d+:(\d+): (?:Syntax error: )?(.*?)(?: expecting|\n)", str(error)
        )
        detail = f": {found[2]}, at character {found[1]}" if found else ""
        message = f"{quote(source)} is not a CEL expression{detail}"
        raise Invalid(message, "Check its brackets, quotes and operators.") from None


def evaluate(source: str, variables: dict[str, Json]) -> Json:
    """Return the value of an expression. Raise Missing or Invalid if it has none."""
    parse(source)  # A syntax error must quote the user's text, and not the rewritten one.
    if _LONG_NUMBER.search(json.dumps(variables, default=str)):
        variables = _box_big_integers(variables)
    try:
        return _execute(source, variables, absorb_errors=False)
    except Invalid as first:
        # The error may come from an element that `exists` or `all` should have ignored. Absorbing
        # such errors calls Python for each element, so it is only the second try.
        absorbing = cel_macros.rewrite(source, absorb_errors=True)
        if absorbing == cel_macros.rewrite(source, absorb_errors=False):
            raise
        try:
            return _execute(source, variables, absorb_errors=True)
        except Missing as second:
            # If no element decided the answer, the first try's error says what is wrong.
            raise (first if cel_macros.ANSWER_KEY in second.message else second) from None


def _execute(source: str, variables: dict[str, Json], *, absorb_errors: bool) -> Json:
    import cel

    program = parse(cel_macros.rewrite(source, absorb_errors=absorb_errors))
    functions: dict[str, Callable[..., Json]] = {
        "range": _bounded_range(),
        "min": partial(_min_or_max, min),
        "max": partial(_min_or_max, max),
        "sum": lambda items, start=0: _box_big_integers(sum(_without_nulls(items), start)),
        "string": _string,
        "bool": _bool,
        **cel_macros.functions(),
    }
    try:
        value = program.execute(cel.Context(variables, functions))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the Rust library does not derive from Exception.
        reason = f"there is no key {error}" if isinstance(error, KeyError) else str(error)
        reason = re.sub(r"Function '\w+' error: Python function call failed: \w+: ", "", reason)
        reason, _, fix = reason.partition(". ")
        kind = Missing if isinstance(error, LookupError) else Invalid
        if kind is Invalid and _BOX_KEY in repr(variables):
            fix = "It reads an integer of more than 64 bits, which CEL can only pass on."
        raise kind(f"{quote(source)} cannot be evaluated: {reason[:300]}", fix[:300]) from None
    return _from_cel(check_json(value))


def _without_nulls(items: Json) -> list[Json]:
    """Leave out nulls, so that `min`, `max` and `sum` ignore a loop's items that failed."""
    return [_from_cel(item) for item in items if item is not None]


def _min_or_max(choose: Callable[[list[Json]], Json], *arguments: Json) -> Json:
    """Apply `choose` to one list, or to several arguments."""
    if not (values := _without_nulls(arguments[0] if len(arguments) == 1 else arguments)):
        raise ValueError(
            f"{choose.__name__}() got no value. Check that the list has one, with `when`."
        )
    return _box_big_integers(choose(values))


def _string(value: Json) -> str:
    """Convert a bool or a boxed integer. The library's `string()` handles the other types."""
    value = _from_cel(value)
    if not isinstance(value, int):
        raise TypeError(f"string() cannot convert {quote(value)}")
    return json.dumps(value)


def _bool(value: Json) -> bool:
    if (word := str(value).lower()) not in ("true", "false"):
        raise ValueError(f"bool() cannot convert {quote(value)}")
    return word == "true"


def _bounded_range() -> Callable[..., list[int]]:
    """Return a `range` function whose calls all share one limit on the number of items.

    With a limit for each call, nested calls could multiply it.
    """
    remaining = limits.RANGE_ITEMS

    def bounded(*bounds: int) -> list[int]:
        nonlocal remaining
        if wrong := [bound for bound in bounds if not isinstance(bound, int)]:
            raise ValueError(f"range() takes whole numbers, and got {quote(wrong[0])}. Use int().")
        numbers = range(*bounds)
        remaining -= len(numbers)
        if remaining < 0:
            raise ValueError(f"range() may give at most {limits.RANGE_ITEMS:,} items")
        return list(numbers)

    return bounded


def _box_big_integers(value: Json) -> Json:
    """Wrap each integer of more than 64 bits in a map that holds its digits as text.

    The library would round such an integer to a float. In a map, it passes through unchanged, and
    arithmetic on it is an error. `_from_cel` unwraps it.
    """
    if isinstance(value, dict):
        return {key: _box_big_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_box_big_integers(item) for item in value]
    return {_BOX_KEY: str(value)} if type(value) is int and not -(2**63) <= value < 2**64 else value


def _from_cel(value: Json) -> Json:
    """Unwrap boxed integers, and sort the keys of each map.

    The library returns a map's keys in random order, but the same inputs must give the same text.
    """
    if isinstance(value, dict):
        if value.keys() == {_BOX_KEY} and re.fullmatch(r"-?[0-9]{19,400}", str(value[_BOX_KEY])):
            return int(value[_BOX_KEY])
        return {key: _from_cel(value[key]) for key in sorted(value)}
    return [_from_cel(item) for item in value] if isinstance(value, list) else value

"""CEL, with `range`, `min`, `max` and `sum` added, and every failure turned into Invalid."""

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

_ADDED = {"range", "min", "max", "sum"}
_STANDARD = """
    bool bytes contains double duration dyn endsWith getDate getDayOfMonth getDayOfWeek
    getDayOfYear getFullYear getHours getMilliseconds getMinutes getMonth getSeconds int matches
    size startsWith string timestamp uint
"""
FUNCTIONS = frozenset(_ADDED | set(_STANDARD.split()))
_LONG_NUMBER = re.compile(r"[ \[-][0-9]{19}")
_BOX = "refloat.integer"


class Missing(Invalid):
    """An expression read a key or an item that is not there."""


@lru_cache(maxsize=4096)
def parse(source: str) -> "Program":
    import cel  # It takes a third of a second to import, and plain references do not need it.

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
    parse(source)  # So that a syntax error quotes what the user wrote.
    if _LONG_NUMBER.search(json.dumps(variables, default=str)):
        variables = _boxed(variables)
    try:
        return _execute(source, variables, past_errors=False)
    except Invalid as first:
        # Going on past errors calls Python for each element, so it is done only when needed.
        if cel_macros.rewritten(source, past_errors=True) == cel_macros.rewritten(
            source, past_errors=False
        ):
            raise
        try:
            return _execute(source, variables, past_errors=True)
        except Missing as second:
            raise (first if cel_macros.UNDECIDED in second.message else second) from None


def _execute(source: str, variables: dict[str, Json], *, past_errors: bool) -> Json:
    import cel

    program = parse(cel_macros.rewritten(source, past_errors=past_errors))
    functions: dict[str, Callable[..., Json]] = {
        "range": _bounded_range(),
        "min": partial(_extreme, min),
        "max": partial(_extreme, max),
        "sum": lambda items, start=0: _boxed(sum(_present(items), start)),
        "string": _string,
        "bool": _bool,
        **cel_macros.functions(),
    }
    try:
        value = program.execute(cel.Context(variables, functions))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the Rust evaluator is no Exception.
        reason = f"there is no key {error}" if isinstance(error, KeyError) else str(error)
        reason = re.sub(r"Function '\w+' error: Python function call failed: \w+: ", "", reason)
        reason, _, fix = reason.partition(". ")
        kind = Missing if isinstance(error, LookupError) else Invalid
        if kind is Invalid and _BOX in repr(variables):
            fix = "It reads an integer of more than 64 bits, which CEL can only pass on."
        raise kind(f"{quote(source)} cannot be evaluated: {reason[:300]}", fix[:300]) from None
    return _from_cel(check_json(value))


def _present(items: Json) -> list[Json]:
    """A loop's output is null for an item that failed, and a summary passes over those."""
    return [_from_cel(item) for item in items if item is not None]


def _extreme(choose: Callable[[list[Json]], Json], *arguments: Json) -> Json:
    if not (values := _present(arguments[0] if len(arguments) == 1 else arguments)):
        raise ValueError(
            f"{choose.__name__}() got no value. Check that the list has one, with `when`."
        )
    return _boxed(choose(values))


def _string(value: Json) -> str:
    """The library calls this only for what it cannot convert itself."""
    if not isinstance(value := _from_cel(value), int):
        raise TypeError(f"string() cannot convert {quote(value)}")
    return json.dumps(value)


def _bool(value: Json) -> bool:
    if (word := str(value).lower()) not in ("true", "false"):
        raise ValueError(f"bool() cannot convert {quote(value)}")
    return word == "true"


def _bounded_range() -> Callable[..., list[int]]:
    """A `range` with one allowance for a whole evaluation, so that nesting cannot multiply it."""
    left = limits.RANGE_ITEMS

    def bounded(*bounds: int) -> list[int]:
        nonlocal left
        if wrong := [bound for bound in bounds if not isinstance(bound, int)]:
            raise ValueError(f"range() takes whole numbers, and got {quote(wrong[0])}. Use int().")
        numbers = range(*bounds)
        left -= len(numbers)
        if left < 0:
            raise ValueError(f"range() may give at most {limits.RANGE_ITEMS:,} items")
        return list(numbers)

    return bounded


def _boxed(value: Json) -> Json:
    """The library would round an integer of more than 64 bits to a float.

    Inside a map its digits pass through unchanged, and arithmetic on it is an error.
    """
    if isinstance(value, dict):
        return {key: _boxed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_boxed(item) for item in value]
    return {_BOX: str(value)} if type(value) is int and not -(2**63) <= value < 2**64 else value


def _from_cel(value: Json) -> Json:
    """The evaluator's maps come out in random order; the same inputs must give the same text."""
    if isinstance(value, dict):
        if value.keys() == {_BOX} and re.fullmatch(r"-?[0-9]{19,400}", str(value[_BOX])):
            return int(value[_BOX])
        return {key: _from_cel(value[key]) for key in sorted(value)}
    return [_from_cel(item) for item in value] if isinstance(value, list) else value

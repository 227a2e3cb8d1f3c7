"""CEL, with `range`, `min`, `max` and `sum` added, and every failure turned into Invalid."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from refloat import limits
from refloat.model import Json
from refloat.problems import Invalid, quote
from refloat.values import check_json

if TYPE_CHECKING:
    from cel.cel import Program

_ADDED = {"range", "min", "max", "sum"}
_STANDARD = """
    bool bytes contains double duration dyn endsWith getDate getDayOfMonth getDayOfWeek
    getDayOfYear getFullYear getHours getMilliseconds getMinutes getMonth getSeconds int matches
    size startsWith string timestamp uint
"""
FUNCTIONS = frozenset(_ADDED | set(_STANDARD.split()))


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
    import cel

    program = parse(source)
    functions: dict[str, Callable[..., Json]] = {
        "range": _bounded_range(), "min": min, "max": max, "sum": sum,
    }  # fmt: skip
    try:
        value = program.execute(cel.Context(variables, functions))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the Rust evaluator is no Exception.
        reason = f"there is no key {error}" if isinstance(error, KeyError) else str(error)
        reason = re.sub(r"Function '\w+' error: Python function call failed: \w+: ", "", reason)
        reason, _, fix = reason.partition(". ")
        kind = Missing if isinstance(error, LookupError) else Invalid
        raise kind(f"{quote(source)} cannot be evaluated: {reason[:300]}", fix[:300]) from None
    return _sorted(check_json(value))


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


def _sorted(value: Json) -> Json:
    """The evaluator's maps come out in random order; the same inputs must give the same text."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value

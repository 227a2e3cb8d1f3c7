"""The functions that a CEL expression can call. `a.f(b)` is the same call as `f(a, b)`."""

import math
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Final, NamedTuple

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.regex import compile_pattern
from refloat.expressions import python_values
from refloat.expressions.budget import CHARS_PER_OPERATION, spend, spend_on_size
from refloat.expressions.cel import times
from refloat.expressions.cel.operators import (
    BINARY,
    INT_RANGE,
    UINT_RANGE,
    CelError,
    UInt,
    keys_of,
    mismatch,
    type_name,
)

_INTEGER: Final = re.compile(r"[+-]?[0-9]{1,100}")
_DOUBLE: Final = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)")


class Function(NamedTuple):
    call: Callable[..., Json]
    arguments: range = range(1, 2)
    """How many it takes."""
    operations: int = 2
    """What a call costs, besides what the function charges for the size of its arguments."""


def _spend_on_text(*texts: str | bytes) -> None:
    spend(sum(map(len, texts)) // CHARS_PER_OPERATION)


def _size(value: Json) -> int:
    if type(value) in (str, bytes, list, dict):
        return len(value)
    raise mismatch("size()", value)


def _integer(name: str, allowed: range, value: Json) -> int:
    if type(value) is str:
        if not _INTEGER.fullmatch(value):
            raise CelError(f"{quote(value)} is not an integer", "For a fraction, use double().")
    elif type(value) not in (int, UInt, float):
        raise mismatch(name, value)
    if (type(value) is float and not math.isfinite(value)) or int(value) not in allowed:
        raise CelError(f"{name} overflows 64 bits")
    return int(value)


def _double(value: Json) -> float:
    if type(value) is str:
        _spend_on_text(value)
        if not _DOUBLE.fullmatch(value.lower()):
            raise CelError(f"{quote(value)} is not a number")
    elif type(value) not in (int, UInt, float):
        raise mismatch("double()", value)
    try:
        return float(value)
    except OverflowError:
        raise CelError("the integer is too large for a double") from None


def _string(value: Json) -> str:
    match value:
        case str():
            return value
        case bool():
            return "true" if value else "false"
        case int():
            return str(int(value))
        case float() if math.isfinite(value):
            return f"{Decimal(repr(value)):f}".removesuffix(".0")
        case float():
            return "NaN" if math.isnan(value) else str(value)
        case bytes():
            _spend_on_text(value)
            return value.decode(errors="replace")
        case datetime():
            return times.timestamp_text(value)
        case timedelta():
            return times.duration_text(value)
    raise mismatch("string()", value)


def _bytes(value: Json) -> bytes:
    if type(value) not in (str, bytes):
        raise mismatch("bytes()", value)
    _spend_on_text(value)
    return value.encode() if isinstance(value, str) else bytes(value)


def _bool(value: Json) -> bool:
    if type(value) is bool:
        return value
    if type(value) is not str:
        raise mismatch("bool()", value)
    if (word := value[:6].lower()) not in ("true", "false"):
        raise CelError(f"{quote(value)} is not true or false")
    return word == "true"


def _on_text(name: str, test: Callable[[str, str], bool]) -> Function:
    def checked(text: Json, other: Json) -> bool:
        if type(text) is not str or type(other) is not str:
            raise mismatch(f"{name}()", text, other)
        _spend_on_text(text, other)
        return test(text, other)

    return Function(checked, range(2, 3), 4)


def _matches(text: str, pattern: str) -> bool:
    spend(len(pattern))
    try:
        compiled = compile_pattern(f"(?-m){pattern}")
    except Invalid as error:
        spend(10_000)  # RE2 may have worked for a while before it found the pattern too large.
        raise CelError(error.message.replace("(?-m)", ""), error.fix) from None
    # At worst, RE2 takes a step for each instruction of its program and each character.
    spend(20 + compiled.programsize * (1 + len(text) // 64))
    return compiled.search(text) is not None


def _range(*bounds: Json) -> list[int]:
    if any(type(bound) not in (int, UInt) for bound in bounds):
        raise CelError("range() takes whole numbers", "Use int().")
    if bounds[2:] == (0,):
        raise CelError("the step of range() is zero")
    numbers = range(*bounds)
    if numbers[limits.RANGE_ITEMS :]:
        raise CelError(f"range() may give at most {limits.RANGE_ITEMS:,} items")
    spend(len(numbers))
    return list(numbers)


def _without_nulls(name: str, items: Json) -> list[Json]:
    """Leave out nulls, so that `min`, `max` and `sum` ignore a loop's items that failed."""
    if type(items) is dict:
        items = keys_of(items)
    if type(items) not in (list, tuple):
        raise mismatch(f"{name}()", items)
    spend(len(items))
    return [item for item in items if item is not None]


def _extreme(choose: Callable[[list[Json]], Json], *arguments: Json) -> Json:
    """Apply `min` or `max` to one list, or to several arguments."""
    name = choose.__name__
    if not (values := _without_nulls(name, arguments[0] if len(arguments) == 1 else arguments)):
        raise CelError(f"{name}() got no value", "Check that the list has one, with `when`.")
    if type(values[0]) in (str, bytes, list):
        spend_on_size(values)
    try:
        return choose(values)
    except TypeError:
        raise mismatch(f"{name}()", *{type(each): each for each in values}.values()) from None


def _sum(items: Json, start: Json = 0) -> Json:
    """Unlike `+`, this adds integers of any size, and mixes them with doubles and bools."""
    values = _without_nulls("sum", items)
    if type(start) is list:
        joined = list(start)
        for each in values:
            joined += BINARY["+"]([], each)
        return joined
    try:
        return sum(values, start)
    except (TypeError, OverflowError):
        raise mismatch("sum()", *{type(each): each for each in (start, *values)}.values()) from None


FUNCTIONS: Final[dict[str, Function]] = {
    "size": Function(_size),
    "type": Function(type_name),
    "dyn": Function(lambda value: value),
    "int": Function(partial(_integer, "int()", INT_RANGE), operations=5),
    "uint": Function(lambda value: UInt(_integer("uint()", UINT_RANGE, value)), operations=5),
    "double": Function(_double, operations=5),
    "string": Function(_string, operations=6),
    "bytes": Function(_bytes, operations=5),
    "bool": Function(_bool),
    "contains": _on_text("contains", str.__contains__),
    "startsWith": _on_text("startsWith", str.startswith),
    "endsWith": _on_text("endsWith", str.endswith),
    "matches": _on_text("matches", _matches),
    "duration": Function(times.to_duration, operations=20),
    "timestamp": Function(times.to_timestamp, operations=8),
    **{name: Function(getter, operations=4) for name, getter in times.GETTERS.items()},
    "range": Function(_range, range(1, 4), 8),
    "min": Function(partial(_extreme, min), range(1, limits.EXPRESSION_CHARS), 8),
    "max": Function(partial(_extreme, max), range(1, limits.EXPRESSION_CHARS), 8),
    "sum": Function(_sum, range(1, 3), 6),
    "getitem": Function(python_values.get_item, range(2, 3), 8),
    "getattr": Function(python_values.get_attribute, range(2, 3), 8),
}

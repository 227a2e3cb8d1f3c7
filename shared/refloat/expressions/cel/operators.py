"""CEL's types and operators, on Python's own values.

CEL converts nothing by itself, so each operator checks the exact types of its operands. That also
keeps Python from treating a bool as a number.
"""

import math
import operator
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Final

from refloat.common.model import Json
from refloat.expressions.budget import CHARS_PER_OPERATION, ITEMS_PER_OPERATION, spend

INT_RANGE: Final = range(-(2**63), 2**63)
UINT_RANGE: Final = range(2**64)


class UInt(int):
    """CEL's unsigned integer, such as `1u`."""


class CelError(Exception):
    """An error that `||`, `&&`, `exists` and `all` ignore if the answer does not depend on it."""

    def __init__(self, message: str, fix: str = "") -> None:
        self.message, self.fix = message, fix


class NoSuchKey(CelError):
    pass


TYPE_NAMES: Final = {
    bool: "bool",
    int: "int",
    UInt: "uint",
    float: "double",
    str: "string",
    bytes: "bytes",
    list: "list",
    dict: "map",
    type(None): "null_type",
    datetime: "google.protobuf.Timestamp",
    timedelta: "google.protobuf.Duration",
}
_NUMBERS: Final = frozenset({int, UInt, float})
_ORDERED: Final = frozenset({bool, str, bytes, datetime, timedelta})
_TIME_OPERANDS: Final = {
    "+": {(datetime, timedelta), (timedelta, datetime), (timedelta, timedelta)},
    "-": {(datetime, timedelta), (datetime, datetime), (timedelta, timedelta)},
}


def type_name(value: Json) -> str:
    return TYPE_NAMES[type(value)]


def mismatch(what: str, *operands: Json) -> CelError:
    """The error for an operator or a function that is not defined for these types."""
    kinds = set(map(type, operands))
    fix = ""
    if len(kinds) > 1 and kinds <= _NUMBERS:
        fix = "Convert one of them, with double() or int()."
    elif len(kinds) > 1 and str in kinds:
        fix = "Convert one of them, for example with string() or int()."
    names = " and ".join(map(type_name, operands)) or "no arguments"
    return CelError(f"{what} is not defined for {names}", fix)


def truth(value: Json, what: str) -> bool:
    if value is True or value is False:
        return value
    raise CelError(f"{what} needs true or false, and got a {type_name(value)}", "Compare it.")


def map_key(value: Json) -> Json:
    """A map's key for `value`. A bool is wrapped, since Python takes it for 0 or 1."""
    kind = type(value)
    if kind is str:
        if len(value) > CHARS_PER_OPERATION:
            spend(len(value) // CHARS_PER_OPERATION)
        return value
    if kind is bool:
        return (value,)
    if kind is int or kind is UInt:
        return value
    raise CelError(f"a {type_name(value)} cannot be the key of a map")


def keys_of(mapping: dict[Json, Json]) -> list[Json]:
    """A map's keys in order, so that a macro over a map always gives the same result."""
    spend(3 * len(mapping))
    ordered = sorted(mapping, key=lambda key: (type(key).__name__, key))
    return [key[0] if type(key) is tuple else key for key in ordered]


def index(container: Json, key: Json) -> Json:
    if type(container) is dict:
        try:
            return container[map_key(key)]
        except KeyError:
            raise NoSuchKey(f"there is no key {str(key)[:100]!r}") from None
    if type(container) is list and type(key) in (int, UInt):
        if 0 <= key < len(container):
            return container[key]
        raise NoSuchKey(f"there is no item {key} in a list of {len(container)}")
    raise CelError(f"a {type_name(container)} has no {str(map_key(key))[:100]!r}")


def equal(left: Json, right: Json) -> bool:
    kind = type(left)
    if kind is not type(right):
        return kind in _NUMBERS and type(right) in _NUMBERS and left == right
    if kind is list:
        if len(left) != len(right):
            return False
        spend(4 + len(left))
        return all(map(equal, left, right))
    if kind is dict:
        if len(left) != len(right):
            return False
        spend(4 + 2 * len(left))
        return all(key in right and equal(value, right[key]) for key, value in left.items())
    if (kind is str or kind is bytes) and len(left) > CHARS_PER_OPERATION:
        spend(min(len(left), len(right)) // CHARS_PER_OPERATION)
    return bool(left == right)


def _contains(value: Json, container: Json) -> bool:
    if type(container) is dict:
        return map_key(value) in container
    if type(container) is not list:
        raise mismatch("in", value, container)
    if type(value) is str:  # Text equals only text, so Python's own search is right, and faster.
        spend(len(container) * (1 + len(value) // 256) // ITEMS_PER_OPERATION)
        return value in container
    spend(len(container))
    return any(equal(value, item) for item in container)


def negate(value: Json) -> Json:
    if type(value) is float or type(value) is timedelta:
        return -value
    if type(value) is int:
        return _fitted(-value, int)
    raise mismatch("-", value)


def _fitted(value: int, kind: type[int]) -> int:
    if kind is int and -(2**63) <= value < 2**63:
        return value
    if kind is UInt and 0 <= value < 2**64:
        return UInt(value)
    raise CelError(
        "the integer overflows 64 bits", "A larger one can only be passed on or compared."
    )


def _quotient(left: int, right: int) -> int:
    """CEL rounds towards zero, where Python rounds down."""
    if right == 0:
        raise CelError("division by zero")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _divide_doubles(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _arithmetic(
    sign: str,
    on_integers: Callable[[int, int], int],
    on_others: Callable[[Json, Json], Json] | None,
) -> Callable[[Json, Json], Json]:
    def calculate(left: Json, right: Json) -> Json:
        kind = type(left)
        if kind is type(right):
            if kind is int or kind is UInt:
                return _fitted(on_integers(left, right), kind)
            if kind is float and on_others:
                return on_others(left, right)
            if sign == "+" and kind in (str, bytes, list):
                rate = ITEMS_PER_OPERATION if kind is list else CHARS_PER_OPERATION
                spend(1 + (len(left) + len(right)) // rate)
                return left + right
        if on_others and (kind, type(right)) in _TIME_OPERANDS.get(sign, ()):
            try:
                return on_others(left, right)
            except OverflowError:
                raise CelError("the time is out of range") from None
        raise mismatch(sign, left, right)

    return calculate


def _comparison(sign: str, compare: Callable[[Json, Json], bool]) -> Callable[[Json, Json], bool]:
    def checked(left: Json, right: Json) -> bool:
        kind = type(left)
        if kind in _NUMBERS and type(right) in _NUMBERS:
            return compare(left, right)
        if kind is not type(right) or kind not in _ORDERED:
            raise mismatch(sign, left, right)
        if kind is str or kind is bytes:
            spend(min(len(left), len(right)) // CHARS_PER_OPERATION)
        return compare(left, right)

    return checked


BINARY: Final[dict[str, Callable[[Json, Json], Json]]] = {
    "+": _arithmetic("+", operator.add, operator.add),
    "-": _arithmetic("-", operator.sub, operator.sub),
    "*": _arithmetic("*", operator.mul, operator.mul),
    "/": _arithmetic("/", _quotient, _divide_doubles),
    "%": _arithmetic("%", lambda left, right: left - right * _quotient(left, right), None),
    "==": equal,
    "!=": lambda left, right: not equal(left, right),
    "<": _comparison("<", operator.lt),
    "<=": _comparison("<=", operator.le),
    ">": _comparison(">", operator.gt),
    ">=": _comparison(">=", operator.ge),
    "in": _contains,
}

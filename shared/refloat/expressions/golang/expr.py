"""The operators and built-in functions of expr, the language of Argo's `{{= … }}` expressions.

Only those that differ from Python's are here. The others are in `text_operators.py`.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.expressions import jsonpath
from refloat.expressions.golang.printing import from_json, to_json


def equal(left: Json, right: Json) -> bool:
    """Compare as expr does: text never equals a number, and a bool equals only a bool."""
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(equal, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(equal(left[key], right[key]) for key in left)
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def sliced(value: Json, start: int | None, end: int | None) -> Json:
    """Slice a list or text. Go counts positions in text in bytes, and not in characters."""
    if isinstance(value, str):
        return value.encode()[start:end].decode(errors="replace")
    return value[start:end]


def split(text: str, separator: str, limit: int = -1) -> list[str]:
    """Split into at most `limit` pieces, if that is not negative.

    An empty separator splits between the characters.
    """
    if limit == 0:
        return []
    if separator:
        return text.split(separator, limit - 1 if limit > 0 else -1)
    return [*text[: limit - 1], text[limit - 1 :]] if 0 < limit < len(text) else list(text)


def upper(text: str) -> str:
    """Change case as Go does, which maps each character to exactly one. So `ß` stays `ß`."""
    return "".join(each if len(each.upper()) > 1 else each.upper() for each in text)


def lower(text: str) -> str:
    return "".join(each.lower()[0] for each in text)


def round_to_float(function: Callable[[float], int], number: float) -> float:
    """Round with `function`. As in Go, the result is a float and keeps its sign, even at zero."""
    return math.copysign(function(number), number)


def remainder(left: int, right: int) -> int:
    """Return Go's `%`, which has the sign of `left`. Python's has the sign of `right`."""
    return abs(left) % abs(right) * (-1 if left < 0 else 1)


def _is_in(item: Json, values: Json) -> bool:
    if isinstance(values, list):
        return any(equal(item, each) for each in values)
    return values is not None and item in values


def _round(number: float) -> float:
    """Round a half away from zero. Python's `round` goes to the nearest even digit."""
    fraction, truncated = math.modf(number)
    return truncated + math.copysign(1, number) if abs(fraction) >= 0.5 else truncated


def _sum(numbers: list[float]) -> float:
    """Add from left to right, as Go does. Since Python 3.12, `sum` corrects rounding errors."""
    return reduce(operator.add, numbers, 0)


def _min_or_max(choose: Callable[[list[Json]], Json]) -> Callable[..., Json]:
    def call(*arguments: Json) -> Json:
        lists = (each if isinstance(each, list) else [each] for each in arguments)
        return choose([item for items in lists for item in items])

    return call


def _unique(values: list[Json]) -> list[Json]:
    first: dict[str, Json] = {}
    for each in values:
        first.setdefault(to_json(each), each)
    return list(first.values())


def _replace(text: str, old: str, new: str, limit: int = -1) -> str:
    if (text.count(old) + 1) * len(new) > limits.VALUE_BYTES:
        raise ValueError
    return text.replace(old, new, limit)


def _jsonpath(text: Json, path: str) -> Json:
    return _follow_path(from_json(text), path.removeprefix("$").removesuffix("."))


def _follow_path(value: Json, path: str) -> Json:
    """Return the value at a JSONPath.

    Each `*` or filter gives a list. A member in which the rest of the path does not exist is left
    out.
    """
    while path:
        test = jsonpath.FILTER.match(path)
        if test:
            segment = "*"
            path = path[test.end() :]
        else:
            segment, path = jsonpath.first_segment(path)
        if segment == "*":
            members = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
            found = []
            for member in members:
                with suppress(LookupError, TypeError):
                    if not test or _passes_filter(member, *test.groups()):
                        found.append(_follow_path(member, path))
            return found
        if isinstance(value, list | str) and segment == "length":
            value = len(value)
        else:
            value = value[int(segment) if isinstance(value, list | str) else segment]
    return value


def _passes_filter(member: Json, key: str, comparison: str, written: str) -> bool:
    found = _follow_path(member, key)
    wanted = written[1:-1] if written[0] in "'\"" else from_json(written)
    if comparison in ("==", "!="):
        return equal(found, wanted) == (comparison == "==")
    return bool(jsonpath.COMPARISONS[comparison](found, wanted))


OPERATORS: Final[dict[str, Callable[..., Json]]] = {
    "expr.==": equal,
    "expr.in": _is_in,
    "expr.%": remainder,
    "expr.slice": sliced,
    "expr.split": split,
    "expr.replace": _replace,
    "expr.upper": upper,
    "expr.lower": lower,
    "expr.indexOf": lambda text, part: text.encode().find(part.encode()),
    "expr.ceil": lambda number: round_to_float(math.ceil, number),
    "expr.floor": lambda number: round_to_float(math.floor, number),
    "expr.round": _round,
    "expr.sum": _sum,
    "expr.mean": lambda numbers: _sum(numbers) / len(numbers) if numbers else 0.0,
    "expr.min": _min_or_max(min),
    "expr.max": _min_or_max(max),
    "expr.uniq": _unique,
    "expr.toJSON": lambda value: to_json(value, indent="  "),
    "expr.fromJSON": from_json,
    "expr.jsonpath": _jsonpath,
}

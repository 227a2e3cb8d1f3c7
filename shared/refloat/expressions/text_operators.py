"""The operators and functions for formats whose values are mostly text, such as Argo and Katib.

A front end translates an expression of its format into nested `Apply` terms, which it builds with
`terms.text_operator(name, …)`. `OPERATORS`, at the end of this file, maps each name to its
function.

Stored plans refer to these operators by name. So an operator is never removed and never changes its
meaning, even when no front end emits it any more. New behaviour needs a new name.
"""

import base64
import hashlib
import json
import math
import operator
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.regex import compile_pattern, occurs
from refloat.common.values import check_json, from_text, whole_numbers
from refloat.expressions.golang import conditions, expr, loops, printing, sprig
from refloat.expressions.jsonpath import COMPARISONS, FILTER, segments_of

_GO_LAYOUT: Final = {
    "2006": "%Y", "January": "%B", "Jan": "%b", "Monday": "%A", "Mon": "%a", "Z07:00": "Z",
    "-0700": "%z", "MST": "%Z", "PM": "%p", "01": "%m", "02": "%d", "03": "%I", "04": "%M",
    "05": "%S", "06": "%y", "15": "%H", "%": "%%",
}  # fmt: skip
"""For each part of a Go time layout, the `strftime` directive that means the same."""
_MAX_RANGE_ITEMS: Final = 10_000


def _compact_text(value: Json) -> str:
    """Return text unchanged, and any other value as JSON with no spaces."""
    return value if isinstance(value, str) else _json(whole_numbers(value))


def _typed_if_exact(text: Json, containers: bool = False) -> Json:
    """Return the number or the bool that `text` spells, if no character is lost that way.

    So `1.5` becomes a number, but `1.50` stays text. With `containers`, a JSON list or map is
    parsed too.
    """
    with suppress(Invalid):
        value = from_text(text, "json") if isinstance(text, str) else text
        if isinstance(value, list | dict) and containers:
            return value
        if isinstance(value, int | float) and json.dumps(value) == text:
            return value
    return text


def apply_operator(name: str, *values: Json) -> Json:
    """Call the operator of this name, and raise Invalid if the values do not suit it.

    An operator therefore needs no checks of its own: it may simply raise TypeError or ValueError.
    """
    try:
        result = OPERATORS[name](*values)
    except Invalid:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        raise Invalid(f"cannot apply {name} to {' and '.join(map(quote, values))}") from None
    if isinstance(result, int) and abs(result) >= 2**64:
        raise Invalid(f"the result of {name} is too large")
    return check_json(result)


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _numeric(function: Callable[..., Json]) -> Callable[..., Json]:
    """Restrict a function to numbers. Python would also accept bools, or repeat text with `*`."""

    def call(*values: Json) -> Json:
        if not all(type(value) in (int, float) for value in values):
            raise TypeError
        return function(*values)

    return call


def _integer(value: Json) -> int:
    with suppress(ValueError):
        return int(value)
    return int(float(value))


def _member(value: Json, key: Json) -> Json:
    return value[key] if isinstance(value, list) else value.get(key)


def _number_or_text(text: str) -> Json:
    with suppress(Invalid):
        return whole_numbers(from_text(text, "float"))
    return {"true": True, "false": False}.get(text, text)


def _parsed_or_text(text: Json) -> Json:
    with suppress(Invalid):
        return from_text(text, "json") if isinstance(text, str) else text
    return text


def _jsonpath(text: Json, path: str) -> Json:
    """Return the value at `path`, or the list of all matches if the path has `*` or a filter."""
    if test := FILTER.search(path):
        key, comparison, written = test.groups()
        wanted = written[1:-1] if written[0] in "'\"" else _number_or_text(written)
        found = []
        for item in _jsonpath(text, f"{path[: test.start()]}[*]"):
            with suppress(LookupError, TypeError):
                if COMPARISONS[comparison](_jsonpath([item], f"[0]{key}"), wanted):
                    found.append(item)
        return _jsonpath(found, f"[*]{path[test.end() :]}")
    found = [_parsed_or_text(text)]
    segments = segments_of(path)
    for segment in segments:
        if segment == "*":
            found = [
                v for each in found for v in (each.values() if isinstance(each, dict) else each)
            ]
        else:
            found = [each[int(segment) if isinstance(each, list) else segment] for each in found]
    return found if "*" in segments else found[0]


def _require_list(value: Json) -> Json:
    if not isinstance(value, list):
        raise Invalid(f"{quote(value)} is not a list", "A parameter is text: use fromJSON().")
    return value


def _range(first: int, last: int) -> list[int]:
    """Return the integers from `first` to `last`, including both."""
    if last - first >= _MAX_RANGE_ITEMS:
        raise Invalid(f"a range may have {_MAX_RANGE_ITEMS:,} items", "Use withSequence.")
    return list(range(first, last + 1))


def _get(values: Json, key: Json) -> Json:
    with suppress(LookupError, TypeError):
        return values[key]
    return None


def _round(number: float, places: int = 0) -> float:
    """Round a half away from zero. Python's `round` goes to the nearest even digit."""
    scale = math.pow(10, places)
    return math.trunc(number * scale + math.copysign(0.5, number)) / scale


def _printf(pattern: str, *values: Json) -> str:
    # A width of three digits, or one taken from an argument, could make the text huge.
    if re.search(r"%[^a-zA-Z%]*([0-9]{3}|\*)", pattern):
        raise ValueError
    words = (each if type(each) in (int, float) else _compact_text(each) for each in values)
    return pattern.replace("%v", "%s") % tuple(words)


def _regex_replace(pattern: str, text: str, new: str) -> str:
    if (len(text) + 1) * len(new) > limits.VALUE_BYTES:
        raise ValueError

    def filled(found: re.Match[str]) -> str:
        return re.sub(r"\$\{?([0-9])\}?", lambda group: found[int(group[1])] or "", new)

    return str(compile_pattern(pattern).sub(filled, text))


def _parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _seconds_since(timestamp: str) -> str:
    """Return the time since `timestamp`, as text.

    This reads the clock, so it may be used only in a task's own terms, which the executor
    evaluates. What the scheduler evaluates must give the same value every time.
    """
    return f"{(datetime.now(UTC) - _parse_time(timestamp)).total_seconds():.3f}"


def _strftime(timestamp: str, pattern: str) -> str:
    parsed = _parse_time(timestamp)
    return str(int(parsed.timestamp())) if pattern == "%s" else parsed.strftime(pattern)


def _format_go_date(timestamp: str, layout: str) -> str:
    """Format a time by a Go layout, which shows how one fixed moment in 2006 would look."""
    return _strftime(timestamp, re.sub("|".join(_GO_LAYOUT), lambda m: _GO_LAYOUT[m[0]], layout))


def _sequence(start: Json, end: Json, count: Json = None, pattern: str = "%d") -> list[str]:
    """Return the items of Argo's `withSequence`, which counts down if `end` is below `start`."""
    first = _integer(start)
    last = _integer(end) if count is None else first + _integer(count) - 1
    step = 1 if count is not None or last >= first else -1
    if (last - first) * step >= limits.LOOP_ITEMS or re.search(r"%[^a-zA-Z%]*[0-9]{3}", pattern):
        raise Invalid(f"a sequence may have {limits.LOOP_ITEMS:,} short items")
    return [pattern.replace("%v", "%d") % number for number in range(first, last + step, step)]


def _replace(text: str, old: str, new: str) -> str:
    if (text.count(old) + 1) * len(new) > limits.VALUE_BYTES:
        raise ValueError
    return text.replace(old, new)


def _expand_variables(text: str, variables: dict[str, str]) -> str:
    """Expand text as Kubernetes expands an argument: `$(NAME)` is a variable, and `$$` is `$`."""
    return re.sub(
        r"\$\$|\$\(([\w.-]+)\)",
        lambda found: variables.get(found[1], found[0]) if found[1] else "$",
        text,
    )


def _fail(message: str, fix: str) -> Json:
    raise Invalid(message, fix)


OPERATORS: Final[dict[str, Callable[..., Json]]] = {
    # --- Arithmetic ---
    "+": operator.add,
    "-": _numeric(operator.sub),
    "*": _numeric(operator.mul),
    "/": _numeric(operator.truediv),
    "%": _numeric(lambda left, right: whole_numbers(math.fmod(left, right))),
    "**": _numeric(math.pow),
    "abs": _numeric(abs),
    "ceil": _numeric(math.ceil),
    "floor": _numeric(math.floor),
    "round": _numeric(lambda *given: whole_numbers(_round(*given))),
    "min": min,
    "max": max,
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    # --- Tests ---
    "in": lambda item, values: item in values,
    "matches": lambda text, pattern: occurs(pattern, _compact_text(text)),
    "contains": lambda text, part: part in text,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "hasKey": lambda values, key: key in values,
    "empty": operator.not_,
    "truth": conditions.require_bool,
    # --- Missing values ---
    "default": lambda value, fallback: value or fallback,
    "coalesce": lambda *values: next(filter(None, values), None),
    "fail": _fail,
    # --- Conversions between text and typed values ---
    "text": _compact_text,
    "loose": _typed_if_exact,
    "word": _number_or_text,
    "value": _parsed_or_text,
    "values": lambda texts: [_parsed_or_text(text) for text in texts],
    "structures": lambda texts: [
        _typed_if_exact(t, True) if _compact_text(t)[:1] in "[{" else t for t in texts
    ],
    "int": _integer,
    "float": float,
    "toJson": _json,
    "fromJson": lambda text: from_text(text, "json"),
    "quote": lambda value: _json(_compact_text(value)),
    "toBase64": lambda text: base64.b64encode(text.encode()).decode(),
    "fromBase64": lambda text: base64.b64decode(text).decode(),
    "sha256": lambda text: hashlib.sha256(text.encode()).hexdigest(),
    # --- Text ---
    "len": len,
    "upper": str.upper,
    "lower": str.lower,
    "title": str.title,
    "trim": str.strip,
    "trimPrefix": str.removeprefix,
    "trimSuffix": str.removesuffix,
    "trunc": lambda text, length: text[:length] if length >= 0 else text[length:],
    "replace": _replace,
    "split": lambda text, separator: text.split(separator),
    "join": lambda values, separator="": separator.join(map(_compact_text, values)),
    "indexOf": str.find,
    "substr": lambda text, start, end: text[max(start, 0) : None if end < 0 else end],
    "nospace": lambda text: "".join(text.split()),
    "printf": _printf,
    "regexFind": lambda text, pattern: (compile_pattern(pattern).search(text) or [""])[0],
    "regexReplaceAll": _regex_replace,
    "expand": _expand_variables,
    # --- Lists and maps ---
    "member": _member,
    "get": _get,
    "slice": lambda value, start, end: value[start:end],
    "jsonpath": _jsonpath,
    "keys": lambda values: sorted(values.keys()),
    "mapValues": lambda values: [values[key] for key in sorted(values.keys())],
    "first": lambda values: values[0] if values else None,
    "last": lambda values: values[-1] if values else None,
    "items": _require_list,
    # The items of [item, keep] pairs whose second entry is true.
    "kept": lambda pairs: [item for item, keep in pairs if keep],
    "sort": lambda values, order="asc": sorted(_require_list(values), reverse=order == "desc"),
    "reverse": lambda values: _require_list(values)[::-1],
    "uniq": lambda values: list({_json(each): each for each in _require_list(values)}.values()),
    "concat": lambda *lists: [each for values in lists for each in _require_list(values)],
    # One map for each row of the columns, with `names` as its keys.
    "zip": lambda names, *columns: [
        dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)
    ],
    "..": _range,
    "until": lambda end: _range(0, end - 1),
    "count": _sequence,
    # --- Paths ---
    "base": lambda path: posixpath.basename(path.rstrip("/")),
    "dir": lambda path: posixpath.dirname(path) or ".",
    "ext": lambda path: posixpath.splitext(path)[1],
    # An artifact whose URI points to a path inside the given artifact.
    "below": lambda found, path: (
        found | {"uri": found["uri"] and f"{found['uri']}/{path.strip('/')}"}
    ),
    # --- Times ---
    "strftime": _strftime,
    "date": _format_go_date,
    "since": _seconds_since,
    # --- Argo's languages, with the exact behaviour of their Go implementations ---
    **conditions.OPERATORS,
    **expr.OPERATORS,
    **loops.OPERATORS,
    **printing.OPERATORS,
    **sprig.OPERATORS,
}

"""The functions of the Go library sprig, which Argo's expressions call as `sprig.<name>(…)`.

Only those that differ from expr's functions are here. They take their arguments in sprig's own
order. Sprig reads text that is not a number as 0, and workflows rely on that for an empty
parameter.
"""

import base64
import math
import operator
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial, reduce
from typing import Any, Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.regex import compile_pattern
from refloat.expressions.golang import expr
from refloat.expressions.golang.printing import from_json, printed, quoted, to_json

_MAX_RANGE_ITEMS: Final = 10_000
_GROUP_REFERENCE: Final = re.compile(r"\$(?:\$|(\w+)|\{(\w+)\})")
"""Matches `$1`, `$name`, `${name}` or `$$` in the replacement for a regular expression."""
_LAYOUT: Final = {
    "January": "%B", "Jan": "%b", "Monday": "%A", "Mon": "%a", "MST": "UTC", "2006": "%Y",
    "_2006": "_%Y", "Z07:00": "Z", "Z0700": "Z", "Z07": "Z", "-07:00": "+00:00", "-0700": "+0000",
    "-07": "+00", "002": "%j", "01": "%m", "02": "%d", "03": "%I", "04": "%M", "05": "%S",
    "06": "%y", "15": "%H", "_2": "%e", "1": "%-m", "2": "%-d", "3": "%-I", "4": "%-M",
    "5": "%-S", "PM": "%p", "%": "%%",
}  # fmt: skip
"""For each part of a Go time layout, the `strftime` directive or the text that it gives in UTC.

A layout shows how one fixed moment, in January 2006, would look. The first part that matches is
taken, so a longer spelling must come before its prefixes.
"""
_LAYOUT_PART: Final = re.compile("|".join([r"[.,](?:0+|9+)(?![0-9])", *_LAYOUT]))


def _integer(value: Json) -> int:
    """Convert to an int. Text is parsed like a literal in Go source, so `010` is octal."""
    if isinstance(value, str):
        digits = re.sub(r"\.0+\Z", "", value)
        with suppress(ValueError):
            if digits == digits.strip():
                return int(re.sub(r"^([-+]?)0(?=[0-9_])", r"\g<1>0o", digits), 0)
    return int(value) if isinstance(value, int | float) else 0


def _float(value: Json) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) or value == value.strip():
            return float(value)
    return 0.0


def _on_integers(function: Callable[[int, int], int]) -> Callable[..., int]:
    return lambda *values: reduce(function, map(_integer, values))


def _on_decimals(function: Callable[[Decimal, Decimal], Decimal]) -> Callable[..., float]:
    """Apply `function` in decimal arithmetic, as sprig does, so that 0.1 + 0.2 is 0.3."""

    def call(*values: Json) -> float:
        with localcontext(prec=1000):
            return float(reduce(function, (Decimal(repr(_float(each))) for each in values)))

    return call


def _divide(left: Decimal, right: Decimal) -> Decimal:
    return (left / right).quantize(Decimal("1e-16"), ROUND_HALF_UP)


def _round(value: Json, places: int = 0, threshold: float = 0.5) -> float:
    """Round up if the fraction reaches `threshold`, and otherwise down.

    As in sprig, a negative number has a negative fraction, so it is always rounded down.
    """
    scale = math.pow(10, places)
    scaled = _float(value) * scale
    rounding = math.ceil if math.modf(scaled)[0] >= threshold else math.floor
    return expr.round_to_float(rounding, scaled) / scale


def _texts(values: Json) -> list[str]:
    listed = values if isinstance(values, list) else [values]
    return [printed(each) for each in listed if each is not None]


def _until(end: int) -> list[int]:
    if abs(end) > _MAX_RANGE_ITEMS:
        raise Invalid(f"a range may have {_MAX_RANGE_ITEMS:,} items", "Use withSequence.")
    return list(range(0, end, -1 if end < 0 else 1))


def _truncate(length: int, text: str) -> Json:
    return expr.sliced(text, None, length) if length >= 0 else expr.sliced(text, length, None)


def _from_json(text: str) -> Json:
    with suppress(Invalid):
        return from_json(text)
    return None


def _folder(path: str) -> str:
    return re.sub("^//", "/", posixpath.normpath(posixpath.dirname(path)))


def _replace_all(pattern: str, text: str, new: str) -> str:
    def group(found: Any, reference: re.Match[str]) -> str:
        if (name := reference[1] or reference[2]) is None:
            return "$"
        with suppress(LookupError):
            return found[int(name) if name.isdigit() else name] or ""
        return ""

    pieces: list[str] = []
    position = size = 0
    previous_end = -1
    for found in compile_pattern(pattern).finditer(text):
        if found.end() == previous_end:  # Go skips an empty match right after another match.
            continue
        filled = _GROUP_REFERENCE.sub(partial(group, found), new)
        if (size := size + len(filled)) > limits.VALUE_BYTES:
            raise ValueError
        pieces += [text[position : found.start()], filled]
        position = previous_end = found.end()
    return "".join(pieces) + text[position:]


def _date(layout: str, moment: Json) -> str:
    """Format a time by a Go layout.

    `moment` is a number of seconds since 1970, or RFC 3339 text. It must be a whole second.
    """

    def directive(found: re.Match[str]) -> str:
        return _LAYOUT.get(found[0], "" if found[0].endswith("9") else found[0])

    parsed = (
        datetime.fromisoformat(moment)
        if isinstance(moment, str)
        else datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=moment)
    )
    return parsed.strftime(_LAYOUT_PART.sub(directive, layout))


_FUNCTIONS: Final[dict[str, Callable[..., Json]]] = {
    "int": _integer,
    "int64": _integer,
    "atoi": lambda text: int(text) if re.fullmatch("[-+]?[0-9]+", text) else 0,
    "float64": _float,
    "add": _on_integers(operator.add),
    "add1": lambda value: _integer(value) + 1,
    "sub": _on_integers(operator.sub),
    "mul": _on_integers(operator.mul),
    "div": _on_integers(lambda left, right: (left - expr.remainder(left, right)) // right),
    "mod": _on_integers(expr.remainder),
    "min": _on_integers(min),
    "max": _on_integers(max),
    "addf": _on_decimals(operator.add),
    "subf": _on_decimals(operator.sub),
    "mulf": _on_decimals(operator.mul),
    "divf": _on_decimals(_divide),
    "minf": _on_decimals(min),
    "maxf": _on_decimals(max),
    "ceil": lambda value: expr.round_to_float(math.ceil, _float(value)),
    "floor": lambda value: expr.round_to_float(math.floor, _float(value)),
    "round": _round,
    "title": lambda text: re.sub(r"\b\w", lambda found: expr.upper(found[0]), text),
    "trunc": _truncate,
    "substr": lambda start, end, text: expr.sliced(text, max(start, 0), None if end < 0 else end),
    "quote": lambda *values: " ".join(map(quoted, _texts(list(values)))),
    "join": lambda separator, values: separator.join(_texts(values)),
    "sortAlpha": lambda values: sorted(_texts(values)),
    "has": lambda item, values: any(type(v) is type(item) and v == item for v in values or ()),
    "uniq": lambda values: list({(type(v), to_json(v)): v for v in values}.values()),
    "get": lambda values, key: values.get(key, ""),
    "until": _until,
    "toRawJson": lambda value: to_json(value, for_html=False),
    "fromJson": _from_json,
    "b64dec": lambda text: base64.b64decode(re.sub("[\r\n]", "", text), validate=True).decode(),
    "base": lambda path: posixpath.basename(path.rstrip("/")) or path[:1] or ".",
    "dir": _folder,
    "ext": lambda path: "".join(re.findall(r"\.[^./]*\Z", path)),
    "regexReplaceAll": _replace_all,
    "date": _date,
}
OPERATORS: Final = {f"sprig.{name}": function for name, function in _FUNCTIONS.items()}

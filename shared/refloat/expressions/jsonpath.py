"""Parses the subset of JSONPath that Refloat supports: keys, indexes, `*` and simple filters.

Only the syntax is here. `text_operators.py` and `golang/expr.py` each follow a path in their own
way.
"""

import operator
import re
from collections.abc import Callable
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote

_SEGMENT: Final = re.compile(r"""\.([\w-]+|\*)|\.?\[(?:(-?[0-9]{1,9}|\*)|'([^']*)'|"([^"]*)")\]""")
FILTER: Final = re.compile(
    r"""\[\?\(\s*@((?:\.[\w-]+)*)\s*([=!<>]=|[<>])\s*('[^']*'|"[^"]*"|[\w.+-]+)\s*\)\]"""
)
"""Matches a filter such as `[?(@.name == 'a')]`. Its groups are the path after `@`, the comparison,
and the literal.
"""
_LITERAL: Final = re.compile(r"""['"].*|true|false|null|-?[0-9]+(\.[0-9]+)?""", re.DOTALL)
COMPARISONS: Final[dict[str, Callable[[Json, Json], Json]]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def segments_of(path: str) -> list[str]:
    """Split a path that has no filter into its segments: `$.a[0].*` gives `a`, `0` and `*`."""
    rest = path.removeprefix("$").removesuffix(".")
    segments = []
    while rest:
        segment, rest = first_segment(rest)
        segments.append(segment)
    return segments


def check(path: str) -> None:
    """Raise Invalid unless the whole path is supported, whatever value it will be applied to."""
    rest = path.removeprefix("$").removesuffix(".")
    while rest:
        if (test := FILTER.match(rest)) and _LITERAL.fullmatch(test[3]):
            rest = rest[test.end() :]
        else:
            rest = first_segment(rest)[1]


def first_segment(path: str) -> tuple[str, str]:
    """Return the first segment of a path that has no leading `$`, and the rest of the path."""
    if (segment := _SEGMENT.match(path)) is None:
        message = f"the path is not supported from {quote(path)} on"
        raise Invalid(
            message, "Use keys, indexes and *. A filter of jsonpath() makes one comparison."
        )
    return next(group for group in segment.groups() if group is not None), path[segment.end() :]

"""The part of JSONPath's syntax that Refloat reads: keys, indexes, `*` and simple filters."""

import operator
import re
from collections.abc import Callable
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote

_STEP: Final = re.compile(r"""\.([\w-]+|\*)|\.?\[(?:(-?[0-9]{1,9}|\*)|'([^']*)'|"([^"]*)")\]""")
FILTER: Final = re.compile(
    r"""\[\?\(\s*@((?:\.[\w-]+)*)\s*([=!<>]=|[<>])\s*('[^']*'|"[^"]*"|[\w.+-]+)\s*\)\]"""
)
COMPARISONS: Final[dict[str, Callable[[Json, Json], Json]]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def steps_of(path: str) -> list[str]:
    """The keys of a JSONPath that has only keys, indexes and `*`."""
    rest, steps = path.removeprefix("$").removesuffix("."), []
    while rest:
        step, rest = first_step(rest)
        steps.append(step)
    return steps


def first_step(path: str) -> tuple[str, str]:
    """The first key of a path that has no `$`, and the rest of the path."""
    if (step := _STEP.match(path)) is None:
        message = f"the path is not supported from {quote(path)} on"
        raise Invalid(message, "Use only keys, indexes and *.")
    return next(group for group in step.groups() if group is not None), path[step.end() :]

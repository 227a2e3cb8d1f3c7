"""`refloat.report`, which prints metrics in a form that an executor tells from other output."""

from __future__ import annotations

import sys
from contextvars import ContextVar

from refloat.steps.errors import type_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MARK = "reported metrics:"
reported: ContextVar[dict[str, float] | None] = ContextVar("reported", default=None)
"""Collects the metrics of a trial of a search that runs outside Refloat."""


def report(**metrics: Any) -> None:
    """Report metrics, each as a number. Call it again and again to draw their curves."""
    numbers = {}
    for name, value in metrics.items():
        if name.split() != [name] or "=" in name:
            raise ValueError(f"the metric {name!r} has a space or = in its name. Use _ or /.")
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError):
            raise TypeError(f"the metric {name} is a {type_name(value)}, not a number") from None
    if (collected := reported.get()) is not None:
        collected.update(numbers)
    line = MARK + "".join(f" {name}={number!r}" for name, number in numbers.items())
    stream = sys.stdout if collected is not None else sys.__stdout__ or sys.stdout
    print(line, file=stream, flush=True)

"""Converts between a search's points and the unit cube, in which the samplers work.

Each dimension maps to a number from 0 to 1. The mapping applies the dimension's bounds, step and
distribution, so no sampler needs to know about those.
"""

import json
import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist
from typing import Final, TypeAlias

from refloat.common.model import Json
from refloat.plan.search import Dimension

Point: TypeAlias = dict[str, Json]
Key: TypeAlias = tuple[str | float, ...]

_encode: Final = json.JSONEncoder(sort_keys=True).encode
_NORMAL: Final = NormalDist(0.5, 1 / 6)
"""A normal distribution whose bounds are three standard deviations from its middle."""
_TAIL: Final = _NORMAL.cdf(0)
"""The share of that distribution which lies beyond each bound, and is cut off."""


class Space:
    def __init__(self, dimensions: dict[str, Dimension]) -> None:
        self.dimensions = dimensions
        self.size = math.prod(each.size for each in dimensions.values())

    def point(self, units: Iterable[float]) -> Point:
        pairs = zip(self.dimensions.items(), units, strict=True)
        return {name: from_unit(each, float(unit)) for (name, each), unit in pairs}

    def units(self, points: Sequence[Point]) -> list[tuple[float, ...]]:
        columns = (
            to_units(each, [p[name] for p in points]) for name, each in self.dimensions.items()
        )
        return list(zip(*columns, strict=True))

    def keys(self, points: Sequence[Point]) -> list[Key]:
        """Return keys for comparing points. A range's numbers need no `key_of`, which is slow."""
        columns = (
            [key_of(p[name]) for p in points] if each.choices else [p[name] for p in points]
            for name, each in self.dimensions.items()
        )
        return list(zip(*columns, strict=True))

    def nth(self, index: int) -> Point:
        """Return a point of a finite space by its number. The last dimension changes fastest."""
        point = {}
        for name, each in reversed(self.dimensions.items()):
            index, own = divmod(index, int(each.size))
            point[name] = each.at(own)
        return {name: point[name] for name in self.dimensions}


def key_of(point: Json) -> str:
    """Return a key for comparing points. Unlike Python's equality, it tells 1 from true."""
    return _encode(point)


def from_unit(each: Dimension, unit: float) -> Json:
    unit = min(max(unit, 0), 1)
    if each.choices:
        return each.choices[min(int(unit * len(each.choices)), len(each.choices) - 1)]
    if each.normal:
        unit = _NORMAL.inv_cdf(_TAIL + unit * (1 - 2 * _TAIL))
    low, high = _bounds(each)
    value = low + unit * (high - low)
    value = math.exp(value) if each.log else value
    if each.step is None:
        return min(max(float(f"{value:.8g}"), each.min), each.max)
    return each.at(min(max(round((value - each.min) / each.step), 0), int(each.size) - 1))


def to_units(each: Dimension, values: Sequence[Json]) -> list[float]:
    """The reverse of `from_unit`. It takes many values, as a sampler needs those of all trials."""
    if each.choices:
        units = {key_of(c): (n + 0.5) / len(each.choices) for n, c in enumerate(each.choices)}
        return [units[key_of(value)] for value in values]
    low, high = _bounds(each)
    if high <= low:
        return [0.5] * len(values)
    found = [
        (value - low) / (high - low) for value in (map(math.log, values) if each.log else values)
    ]
    if each.normal:
        found = [(_NORMAL.cdf(unit) - _TAIL) / (1 - 2 * _TAIL) for unit in found]
    return [unit if 0 <= unit <= 1 else float(unit > 1) for unit in found]


def _bounds(each: Dimension) -> tuple[float, float]:
    """Return the range that 0 to 1 maps to.

    With a step it is half a step wider on each side, so that the first and the last value are as
    likely as the others.
    """
    low, high = each.min, each.max
    if each.step is not None:
        low, high = low - each.step / 2, each.at(int(each.size) - 1) + each.step / 2
    return (math.log(max(low, each.min / 2)), math.log(high)) if each.log else (low, high)

"""The tree-structured Parzen estimator (TPE) for one objective, on arrays.

It is the model that Optuna's sampler fits, with the same defaults. But that sampler walks through
all trials in Python several times for each parameter, which in a long search takes far longer than
the arithmetic does. This is a module of its own, as it imports NumPy.

Points are the rows of an array, with a number from 0 to 1 for each parameter. `choices` gives the
number of each parameter's choices, which have no order, and is 0 for a range.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Final, TypeAlias

import numpy
from numpy.typing import NDArray

from refloat.common.model import Json

_Array: TypeAlias = NDArray[numpy.float64]

_MOST_GOOD: Final = 25
"""By default the best tenth of the trials count as good, but no more than this many."""
_RECENT: Final = 25
"""This many of a density's latest points have full weight, and earlier ones have ever less."""
_NEGLIGIBLE: Final = 6
"""From here on, `erf` is 1 to the precision of a float."""


def proposals(
    points: Sequence[Sequence[float]],
    losses: Sequence[float],
    choices: Sequence[int],
    settings: dict[str, Json],
    seed: int,
    *,
    multivariate: bool,
) -> Iterator[list[float]]:
    """Yield points that are likely among the good trials, and unlikely among the others.

    A trial that is running has an infinite loss. So it counts against its neighbourhood, as does
    each point that was yielded before.
    """
    rows, ranked = numpy.array(points).reshape(-1, len(choices)), numpy.array(losses)
    ended = int(numpy.isfinite(ranked).sum())
    count = math.ceil(settings.get("gamma", 0.1) * ended)
    count = count if "gamma" in settings else min(count, _MOST_GOOD)
    is_good = numpy.zeros(len(ranked), bool)
    is_good[numpy.argsort(ranked, kind="stable")[:count]] = True
    good, others = rows[is_good], rows[~is_good]
    rng, prior_weight = numpy.random.default_rng(seed), settings.get("prior_weight", 1)
    columns = list(range(len(choices)))
    while True:
        point: list[float] = []
        for group in [columns] if multivariate else [[each] for each in columns]:
            own = [choices[each] for each in group]
            liked, disliked = (Density(of[:, group], own, prior_weight) for of in (good, others))
            drawn = liked.draw(rng, settings.get("candidates", 24))
            point += drawn[numpy.argmax(liked.log_at(drawn) - disliked.log_at(drawn))].tolist()
        yield point
        others = numpy.vstack([others, point])


class Density:
    """A mixture with a kernel around each point, and a wide one, the prior, as its last."""

    def __init__(self, points: _Array, choices: Sequence[int], prior_weight: float) -> None:
        count = len(points)
        fading = numpy.linspace(1 / max(count, 1), 1, max(count - _RECENT, 0))
        weights = numpy.concatenate([fading, numpy.ones(min(count, _RECENT)), [prior_weight]])
        self._weights = weights / weights.sum()
        self._kernels = [
            _Choices(column, size, prior_weight) if size else _Normals(column)
            for column, size in zip(points.T, choices, strict=True)
        ]

    def draw(self, rng: numpy.random.Generator, count: int) -> _Array:
        chosen = rng.choice(len(self._weights), count, p=self._weights)
        return numpy.column_stack([each.draw(rng, chosen) for each in self._kernels])

    def log_at(self, points: _Array) -> _Array:
        logs = numpy.log(self._weights)
        for kernels, column in zip(self._kernels, points.T, strict=True):
            logs = logs + kernels.log_at(column)
        # `exp` is slow where its result is too small for a float, and such terms add nothing.
        top = logs.max(axis=1)
        terms = numpy.exp(numpy.maximum(logs - top[:, None], -50))
        return numpy.asarray(top + numpy.log(terms.sum(axis=1)))


class _Normals:
    """The kernels for a range: normal distributions that are cut off at 0 and 1.

    Each is as wide as the distance from its value to the farther of its two neighbours.
    """

    def __init__(self, values: _Array) -> None:
        order, widths = numpy.argsort(values), numpy.empty(len(values))
        gaps = numpy.diff(values[order], prepend=0, append=1)
        if len(values) > 1:  # A bound is a neighbour only to a value that has no other.
            gaps[[0, -1]] = 0
        widths[order] = numpy.maximum(gaps[:-1], gaps[1:])
        self._means = numpy.append(values, 0.5)
        self._widths = numpy.append(numpy.clip(widths, 1 / min(len(values) + 2, 100), 1), 1)

    def draw(self, rng: numpy.random.Generator, chosen: NDArray[numpy.int64]) -> _Array:
        means, widths = self._means[chosen], self._widths[chosen]
        drawn = rng.normal(means, widths)
        while (outside := (drawn < 0) | (drawn > 1)).any():
            drawn[outside] = rng.normal(means[outside], widths[outside])
        return drawn

    def log_at(self, values: _Array) -> _Array:
        scales = self._widths * math.sqrt(2)
        inside = (_erf(self._means / scales) + _erf((1 - self._means) / scales)) / 2
        distances = (values[:, None] - self._means) / scales
        return numpy.asarray(-(distances**2) - numpy.log(inside * scales * math.sqrt(math.pi)))


class _Choices:
    """The kernels for choices. Each favours its own choice, and gives the others a small chance."""

    def __init__(self, values: _Array, size: int, prior_weight: float) -> None:
        self._size = size
        self._own = numpy.append((values * size).astype(int), 0)
        faithful = 1 / (1 + size * prior_weight / len(self._own))
        self._faithful = numpy.append(numpy.full(len(values), faithful), 0)
        """For each kernel, the chance that it gives its own choice, and not just any."""

    def draw(self, rng: numpy.random.Generator, chosen: NDArray[numpy.int64]) -> _Array:
        is_own = rng.random(len(chosen)) < self._faithful[chosen]
        drawn = numpy.where(is_own, self._own[chosen], rng.integers(self._size, size=len(chosen)))
        return (drawn + 0.5) / self._size

    def log_at(self, values: _Array) -> _Array:
        is_own = (values * self._size).astype(int)[:, None] == self._own
        return numpy.asarray(numpy.log(is_own * self._faithful + (1 - self._faithful) / self._size))


def _erf(values: _Array) -> _Array:
    """NumPy has no error function, and SciPy is optional."""
    found, near = numpy.ones(len(values)), values < _NEGLIGIBLE
    found[near] = list(map(math.erf, values[near].tolist()))
    return found

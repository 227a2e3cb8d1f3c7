"""Population-based training, in which the worst of a population go on from copies of the best.

A *generation* is `population` trials in a row. Each trial of the next one has a parent, from whose
checkpoint it goes on. That is its own predecessor, with the same parameters. But if the predecessor
was among the worst, it is one of the best, with parameters near that one's.
"""

import random
from typing import Final

from refloat.common.model import Json
from refloat.plan.search import POPULATION, Dimension, Trial
from refloat_tuner.samplers import SamplerInput
from refloat_tuner.space import Point, from_unit, key_of, to_units

_STEPS: Final = 10
"""A parameter moves by a step, and this many make up its range."""


def next_trial(given: SamplerInput) -> Trial | None:
    """Return the next trial, or None if the last generation has not ended yet."""
    settings, number, space = given.study.settings, len(given.trials), given.space
    size, rng = settings.get("population", POPULATION), random.Random(given.proposal_seed)
    start = number - number % size
    before = given.trials[max(start - size, 0) : start]
    if any(trial.state == "running" for trial in before):
        return None
    # If a whole generation has failed, the training of those before it is not thrown away.
    earlier = (given.trials[end - size : end] for end in range(start, 0, -size))
    if not (ranked := next(filter(None, (_ranked(each, given) for each in earlier)), None)):
        return Trial(number=number, params=space.point(rng.random() for _ in space.dimensions))
    count = max(int(size * settings.get("truncation", 0.25)), 1)
    if (own := before[number % size]) in ranked[: size - count]:
        return Trial(number=number, params=own.params, parent=own.number)
    parent = rng.choice(ranked[:count])
    return Trial(number=number, params=_near(parent.params, given, rng), parent=parent.number)


def _ranked(generation: list[Trial], given: SamplerInput) -> list[Trial]:
    """The trials that have succeeded, the best first."""
    losses = ((given.loss(each), each.number) for each in generation if each.state == "succeeded")
    return [given.trials[n] for _, n in sorted(pair for pair in losses if pair[0] is not None)]


def _near(point: Point, given: SamplerInput, rng: random.Random) -> Point:
    """Each parameter is drawn anew by chance, and otherwise moves up or down."""
    chance = given.study.settings.get("resample", 0.25)
    return {
        name: from_unit(each, rng.random())
        if rng.random() < chance
        else _moved(each, point[name], rng.choice((-1, 1)))
        for name, each in given.space.dimensions.items()
    }


def _moved(each: Dimension, value: Json, direction: int) -> Json:
    """A parameter with few values needs several steps to reach its next. At a bound it stays."""
    (unit,) = to_units(each, [value])
    moves = (from_unit(each, unit + direction * n / _STEPS) for n in range(1, _STEPS + 1))
    return next((moved for moved in moves if key_of(moved) != key_of(value)), value)

"""Population-based training, in which the worst of a population go on from copies of the best.

A *generation* is `population` trials in a row. Each trial of the next one has a parent, from whose
checkpoint it goes on. That is its own predecessor, with the same parameters. But if the predecessor
was among the worst, it is one of the best, with parameters near that one's.
"""

import random
from typing import Final

from refloat.plan.search import Trial
from refloat_tuner.samplers import SamplerInput
from refloat_tuner.space import Point

_STEP: Final = 0.1
"""The share of its range by which a parameter moves."""


def next_trial(given: SamplerInput) -> Trial | None:
    """Return the next trial, or None if the last generation has not ended yet."""
    settings, number, space = given.study.settings, len(given.trials), given.space
    size, rng = settings.get("population", 8), random.Random(given.proposal_seed)
    start = number - number % size
    before = given.trials[max(start - size, 0) : start]
    if any(trial.state == "running" for trial in before):
        return None
    losses = ((given.loss(each), each.number) for each in before if each.state == "succeeded")
    ranked = [given.trials[n] for _, n in sorted(pair for pair in losses if pair[0] is not None)]
    if not ranked:
        return Trial(number=number, params=space.point(rng.random() for _ in space.dimensions))
    count = max(int(size * settings.get("truncation", 0.25)), 1)
    if (own := before[number % size]) in ranked[: size - count]:
        return Trial(number=number, params=own.params, parent=own.number)
    parent = rng.choice(ranked[:count])
    return Trial(number=number, params=_near(parent.params, given, rng), parent=parent.number)


def _near(point: Point, given: SamplerInput, rng: random.Random) -> Point:
    """Each parameter is drawn anew by chance, and otherwise moves a step up or down."""
    chance = given.study.settings.get("resample", 0.25)
    return given.space.point(
        rng.random() if rng.random() < chance else unit + rng.choice((-_STEP, _STEP))
        for unit in given.space.units([point])[0]
    )

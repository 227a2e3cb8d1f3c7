"""Hyperband, which tries many points on a small budget and the best of them on larger ones.

The budget is one of the search's parameters, such as the number of epochs. A *rung* is a set of
trials with the same budget, and a *bracket* is a series of rungs, each with the best `1 / eta` of
the one before.
"""

import math
from collections.abc import Callable

from refloat.plan.search import Trial
from refloat_tuner.samplers import SamplerInput
from refloat_tuner.space import Point, key_of


def next_point(given: SamplerInput, draw_untried: Callable[[Point], Point | None]) -> Point | None:
    """Return the next point, or None if a rung must end first or the schedule is complete.

    The tuner keeps no state, so this replays the schedule over the trials so far to find its place.
    `draw_untried` returns a new point with the given budget.
    """
    settings, trials = given.study.settings, given.trials
    name, most, eta = settings["budget"], settings["max_budget"], settings.get("eta", 3)
    dimension = given.space.dimensions[name]
    brackets, position = int(math.log(most) / math.log(eta) + 1e-9), 0

    def budget(rungs_left: int) -> Point:
        amount = max(most / eta**rungs_left, dimension.min)
        return {name: max(round(amount), 1) if dimension.integer else float(f"{amount:.8g}")}

    for bracket in range(brackets, -1, -1):
        count, rung = math.ceil((brackets + 1) / (bracket + 1) * eta**bracket), list[Trial]()
        # A small space may have fewer untried points than the rung has places.
        while (
            len(rung) < count
            and position < len(trials)
            and trials[position].params[name] == budget(bracket)[name]
        ):
            rung.append(trials[position])
            position += 1
        if (
            len(rung) < count
            and position == len(trials)
            and (point := draw_untried(budget(bracket)))
        ):
            return point
        for step in range(1, bracket + 1):
            if any(trial.state == "running" for trial in rung):
                return None
            ranked = sorted((loss, t.number) for t in rung if (loss := given.loss(t)) is not None)
            tried = {key_of(trial.params) for trial in trials[:position]}
            best = (
                trials[number].params | budget(bracket - step)
                for _, number in ranked[: max(int(count / eta**step), 1)]
            )
            promoted = [point for point in best if key_of(point) not in tried]
            if position + len(promoted) > len(trials):
                return promoted[len(trials) - position]
            rung, position = trials[position : position + len(promoted)], position + len(promoted)
    return None

"""Hyperband: the best of each rung are tried again with a larger budget, which is a parameter."""

import math
from collections.abc import Callable

from refloat.plan.search import Trial
from refloat_tuner.samplers import Question
from refloat_tuner.space import Point, key_of


def next_point(question: Question, fresh: Callable[[Point], Point | None]) -> Point | None:
    """Walks the schedule up to the trials so far. `fresh` draws an untried point with a budget.

    None means that a rung must end first, or that the schedule is through.
    """
    settings, trials = question.study.settings, question.trials
    name, most, eta = settings["budget"], settings["max_budget"], settings.get("eta", 3)
    dimension = question.space.dimensions[name]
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
        if len(rung) < count and position == len(trials) and (point := fresh(budget(bracket))):
            return point
        for step in range(1, bracket + 1):
            if any(trial.state == "running" for trial in rung):
                return None
            ranked = sorted(
                (loss, t.number) for t in rung if (loss := question.loss(t)) is not None
            )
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

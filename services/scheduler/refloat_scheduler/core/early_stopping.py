"""The rules that stop a running trial for poor metrics: the median rule, and successive halving.

NaN and the infinities count as reports, and are worse than any number.
"""

import math
import statistics
from collections.abc import Iterator, Sequence

from refloat.plan.search import EarlyStopping, Study
from refloat_scheduler.core.state import NodeState, SearchState
from refloat_scheduler.core.trials import search_of

_Curve = Sequence[float | None]


def in_order(values: dict[int, float | None]) -> _Curve:
    """The reports up to the first that has not arrived."""
    count = next(number for number in range(len(values) + 1) if number not in values)
    return [values[number] for number in range(count)]


def why_to_stop(trial: NodeState, curve: _Curve) -> str | None:
    """The reason if the trial should stop."""
    search = search_of(trial)
    rule = search.study.early_stopping
    if rule is None or trial.stopping or len(curve) < rule.start_step:
        return None
    reason = _halving(trial, search, curve) if rule.eta else _median(trial, rule, curve)
    return reason and f"stopped early: {reason}"


def record_rungs(trial: NodeState, curve: _Curve) -> None:
    """The first value stays. A retry counts its reports anew, perhaps from a checkpoint."""
    search = search_of(trial)
    for step, loss in _rungs(search.study, curve):
        search.rungs.setdefault(step, {}).setdefault(int(trial.name), loss)


def _rungs(study: Study, curve: _Curve) -> Iterator[tuple[int, float]]:
    """Each number of reports at which halving compares trials, with this curve's loss there."""
    rule, objective = study.early_stopping, study.objective
    strategy, step = study.strategies[objective.metric], rule.start_step if rule else 0
    while rule and rule.eta and step <= len(curve):
        counting = curve[step - 1 : step] if strategy == "latest" else curve[:step]
        numbers = [value for value in counting if value is not None]
        choose = max if strategy == "max" else min
        yield step, objective.loss(choose(numbers)) if numbers else math.inf
        step *= rule.eta


def _halving(trial: NodeState, search: SearchState, curve: _Curve) -> str | None:
    """It is asynchronous: a trial is compared with those that have reached the rung so far."""
    rule, number = search.study.early_stopping, int(trial.name)
    assert rule and rule.eta
    for step, loss in _rungs(search.study, curve):
        if number in (rung := search.rungs.get(step, {})):  # It has passed this one.
            continue
        others = rung.values()
        place, places = sum(each < loss for each in others) + 1, (len(others) + 1) // rule.eta
        if place > max(places, 1) or loss == math.inf:
            metric = search.study.objective.metric
            if loss == math.inf:
                return f"after report {step} its {metric} was NaN or infinite"
            return f"after report {step} its {metric} was in place {place} of {len(others) + 1}"
    return None


def _median(trial: NodeState, rule: EarlyStopping, curve: _Curve) -> str | None:
    """A trial's best value must reach the median of the others' means over as many reports."""
    search, step = search_of(trial), len(curve)
    objective, curves, length = search.study.objective, list(search.curves.values()), step
    if rule.fixed_mean:
        curves, length = curves[: trial.trials_succeeded_before], rule.start_step
    finite = ([value for value in each[:length] if value is not None] for each in curves)
    means = [statistics.fmean(values) for values in finite if values]
    if len(means) < rule.min_trials:
        return None
    if not (numbers := [value for value in curve if value is not None]):
        return f"after report {step} its {objective.metric} was only NaN or infinite"
    best = min(numbers, key=objective.loss)
    bar = statistics.fmean(means) if rule.fixed_mean else statistics.median(means)
    if objective.loss(best) <= objective.loss(bar):
        return None
    return (
        f"after report {step} its best {objective.metric} was {best:g}, "
        f"against a {'mean' if rule.fixed_mean else 'median'} of {bar:g}"
    )

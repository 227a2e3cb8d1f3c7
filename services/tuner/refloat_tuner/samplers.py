"""Each algorithm as a stream of candidates, given the trials so far. Heavy imports are lazy."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

from refloat.plan.search import Study, Trial
from refloat_tuner.space import Point, Space, from_unit, index_of, to_unit

_CANDIDATES: Final = 2000
_GP_TRIALS: Final = 300


@dataclass
class Question:
    study: Study
    space: Space
    trials: list[Trial]
    """Including those that are still running."""
    seed: int
    """The search's, and `own_seed` is this proposal's."""
    own_seed: int

    def loss(self, trial: Trial) -> float | None:
        value = trial.metrics.get(self.study.objective.metric)
        return None if value is None else self.study.objective.loss(value)

    @property
    def measured(self) -> list[tuple[list[float], float]]:
        losses = ((trial, self.loss(trial)) for trial in self.trials)
        return [
            (self.space.units(trial.params), loss) for trial, loss in losses if loss is not None
        ]


def sample_random(question: Question) -> Iterator[Point]:
    optuna = _optuna()
    return _ask(question, optuna.samplers.RandomSampler(question.own_seed), history=False)


def sample_tpe(question: Question) -> Iterator[Point]:
    settings = question.study.settings
    options = {
        "n_startup_trials": settings.get("initial", 10),
        "n_ei_candidates": settings.get("candidates", 24),
    }
    if "gamma" in settings:
        options["gamma"] = lambda count: math.ceil(settings["gamma"] * count)
    if "prior_weight" in settings:
        options["prior_weight"] = settings["prior_weight"]
    multivariate = question.study.algorithm == "multivariate-tpe"
    sampler = _optuna().samplers.TPESampler(
        seed=question.own_seed, multivariate=multivariate, constant_liar=True, **options
    )
    return _ask(question, sampler, history=True)


def sample_sobol(question: Question) -> Iterator[Point]:
    """The sequence from its start. The caller passes over the points that were tried."""
    optuna, names = _optuna(), question.space.dimensions
    study = optuna.create_study(
        sampler=optuna.samplers.QMCSampler(scramble=True, seed=question.seed)
    )
    units = dict.fromkeys(names, optuna.distributions.FloatDistribution(0, 1))
    study.tell(study.ask(units), 0)  # Its first point is random: from that it learns the space.
    while True:
        trial = study.ask(units)
        study.tell(trial, 0)
        yield question.space.point(trial.params[name] for name in names)


def sample_cmaes(question: Question) -> Iterator[Point]:
    """Optuna's sampler keeps a pickled optimiser, so this tells its package the trials anew."""
    import numpy
    from cmaes import CMA

    settings, size = question.study.settings, len(question.space.dimensions)
    restarts, chance = settings.get("restart", "none"), random.Random(question.seed)

    def optimiser(mean: list[float], population: int | None) -> Any:
        bounds = numpy.array([[0.0, 1.0]] * size)
        return CMA(
            numpy.array(mean), settings.get("sigma", 1 / 6), bounds, population_size=population
        )

    current, measured, restarted = optimiser([0.5] * size, None), question.measured, 0
    smallest = current.population_size
    while len(measured) >= (count := current.population_size):
        current.tell([(numpy.array(units), loss) for units, loss in measured[:count]])
        measured = measured[count:]
        if restarts != "none" and current.should_stop():
            restarted += 1
            # IPOP doubles the population each time, and BIPOP goes back to a small one in between.
            doublings = restarted if restarts == "ipop" else (restarted + 1) // 2 * (restarted % 2)
            current = optimiser([chance.random() for _ in range(size)], smallest * 2**doublings)
    current.reseed_rng(question.own_seed)
    while True:
        yield question.space.point(current.ask())


def sample_bayesian(question: Question) -> Iterator[Point]:
    """A Gaussian process from scikit-learn. Optuna's needs torch."""
    settings, space, measured = (
        question.study.settings,
        question.space,
        question.measured[-_GP_TRIALS:],
    )
    if len(measured) < max(settings.get("initial", 10), 2):
        yield from sample_random(question)
        return
    import numpy
    from scipy.stats import norm
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    best_units, best = min(measured, key=lambda pair: pair[1])
    # A trial that is under way, or failed, is taken to be middling, so its place is not tried
    # again.
    middling = float(numpy.median([loss for _, loss in measured]))
    unknown = [
        (space.units(t.params), middling) for t in question.trials if question.loss(t) is None
    ]
    inputs, losses = zip(*measured, *unknown[-_GP_TRIALS:], strict=True)
    size = len(best_units)
    kernel = kernels.ConstantKernel() * kernels.Matern(
        [0.3] * size, (0.01, 10), nu=2.5
    ) + kernels.WhiteKernel(1e-4, (1e-8, 1))
    model = GaussianProcessRegressor(kernel, normalize_y=True).fit(inputs, losses)
    chance = numpy.random.default_rng(question.own_seed)
    near = numpy.array(best_units) + chance.normal(0, 0.05, (_CANDIDATES // 4, size))
    points = [space.point(units) for units in (*chance.random((_CANDIDATES, size)), *near)]
    mean, spread = model.predict([space.units(point) for point in points], return_std=True)
    gain = (best - mean) / numpy.maximum(spread, 1e-12)
    scores = {
        "ei": spread * (gain * norm.cdf(gain) + norm.pdf(gain)),
        "pi": norm.cdf(gain),
        "lcb": 1.96 * spread - mean,
    }
    yield from (
        points[index] for index in numpy.argsort(-scores[settings.get("acquisition", "ei")])
    )


SAMPLERS: Final[dict[str, Callable[[Question], Iterator[Point]]]] = {
    "random": sample_random,
    "tpe": sample_tpe,
    "multivariate-tpe": sample_tpe,
    "sobol": sample_sobol,
    "cmaes": sample_cmaes,
    "bayesian": sample_bayesian,
}


def _optuna() -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


def _ask(question: Question, sampler: Any, *, history: bool) -> Iterator[Point]:
    """Choices stay unordered and every range is a unit one, so Optuna needs no distribution."""
    optuna, dimensions = _optuna(), question.space.dimensions
    kinds = optuna.distributions
    distributions = {
        name: kinds.CategoricalDistribution(range(len(each.choices)))
        if each.choices
        else kinds.FloatDistribution(0, 1)
        for name, each in dimensions.items()
    }
    study = optuna.create_study(sampler=sampler)
    for trial in question.trials if history else ():
        loss = question.loss(trial)
        if loss is not None or trial.state == "running":
            params = {
                name: index_of(each.choices, trial.params[name])
                if each.choices
                else to_unit(each, trial.params[name])
                for name, each in dimensions.items()
            }
            state = (
                optuna.trial.TrialState.RUNNING
                if loss is None
                else optuna.trial.TrialState.COMPLETE
            )
            study.add_trial(
                optuna.trial.create_trial(
                    params=params, distributions=distributions, value=loss, state=state
                )
            )
    while True:
        asked = study.ask(distributions).params
        yield {
            name: each.at(asked[name]) if each.choices else from_unit(each, asked[name])
            for name, each in dimensions.items()
        }

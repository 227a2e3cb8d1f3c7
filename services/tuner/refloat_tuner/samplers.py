"""The search algorithms. Each yields candidate points, best first, given the trials so far.

The caller takes the first candidate that has not been tried. Libraries are imported inside the
functions, because they load slowly and some are an optional extra.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

from refloat.plan.search import Study, Trial
from refloat_tuner.space import Point, Space, from_unit

_CANDIDATES: Final = 2000
"""How many random points Bayesian optimisation scores to choose one."""
_GP_TRIALS: Final = 300
"""The Gaussian process is fitted to this many of the latest trials, as its cost is cubic."""


@dataclass
class SamplerInput:
    study: Study
    space: Space
    trials: list[Trial]
    """All trials, including those that are still running."""
    seed: int
    """The same for the whole search, for algorithms that follow one sequence."""
    proposal_seed: int
    """Different for each proposal."""

    def loss(self, trial: Trial) -> float | None:
        """Return the trial's objective so that lower is better, or None if it has none."""
        value = trial.metrics.get(self.study.objective.metric)
        return None if value is None else self.study.objective.loss(value)

    @property
    def measured(self) -> list[tuple[tuple[float, ...], float]]:
        """The trials that have a loss, each as its point in the unit cube and that loss."""
        known = [(t.params, loss) for t in self.trials if (loss := self.loss(t)) is not None]
        units = self.space.units([params for params, _ in known])
        return list(zip(units, (loss for _, loss in known), strict=True))


def sample_random(given: SamplerInput) -> Iterator[Point]:
    optuna = _optuna()
    return _ask(given, optuna.samplers.RandomSampler(given.proposal_seed), history=False)


def sample_tpe(given: SamplerInput) -> Iterator[Point]:
    study, space = given.study, given.space
    if study.objective.further:
        return _sample_tpe_for_several(given)
    points, losses = [], []
    for trial in given.trials:
        if (loss := given.loss(trial)) is not None or trial.state == "running":
            points.append(trial.params)
            losses.append(math.inf if loss is None else loss)
    if len(losses) - losses.count(math.inf) < study.settings.get("initial", 10):
        return sample_random(given)
    from refloat_tuner import parzen

    proposals = parzen.proposals(
        space.units(points),
        losses,
        [len(each.choices) for each in space.dimensions.values()],
        study.settings,
        given.proposal_seed,
        multivariate=study.algorithm == "multivariate-tpe",
    )
    return map(space.point, proposals)


def _sample_tpe_for_several(given: SamplerInput) -> Iterator[Point]:
    """With several objectives it is hard to say which trials are good, and Optuna does that."""
    settings = given.study.settings
    options = {
        "n_startup_trials": settings.get("initial", 10),
        "n_ei_candidates": settings.get("candidates", 24),
    }
    if "gamma" in settings:
        options["gamma"] = lambda count: math.ceil(settings["gamma"] * count)
    if "prior_weight" in settings:
        options["prior_weight"] = settings["prior_weight"]
    multivariate = given.study.algorithm == "multivariate-tpe"
    sampler = _optuna().samplers.TPESampler(
        seed=given.proposal_seed, multivariate=multivariate, constant_liar=True, **options
    )
    return _ask(given, sampler, history=True)


def sample_sobol(given: SamplerInput) -> Iterator[Point]:
    """Yield the Sobol sequence from its start. The caller skips the points that were tried."""
    optuna, names = _optuna(), given.space.dimensions
    study = optuna.create_study(sampler=optuna.samplers.QMCSampler(scramble=True, seed=given.seed))
    units = dict.fromkeys(names, optuna.distributions.FloatDistribution(0, 1))
    study.tell(study.ask(units), 0)  # Its first point is random: from that it learns the space.
    while True:
        trial = study.ask(units)
        study.tell(trial, 0)
        yield given.space.point(trial.params[name] for name in names)


def sample_cmaes(given: SamplerInput) -> Iterator[Point]:
    """CMA-ES from the `cmaes` package, with the optimiser rebuilt from the trials each time.

    Optuna's sampler cannot be used, because it keeps a pickled optimiser between trials.
    """
    import numpy
    from cmaes import CMA

    settings, size = given.study.settings, len(given.space.dimensions)
    restarts, rng = settings.get("restart", "none"), random.Random(given.seed)

    def optimiser(mean: list[float], population: int | None) -> Any:
        bounds = numpy.array([[0.0, 1.0]] * size)
        return CMA(
            numpy.array(mean), settings.get("sigma", 1 / 6), bounds, population_size=population
        )

    current, measured, restarted = optimiser([0.5] * size, None), given.measured, 0
    smallest = current.population_size
    while len(measured) >= (count := current.population_size):
        current.tell([(numpy.array(units), loss) for units, loss in measured[:count]])
        measured = measured[count:]
        if restarts != "none" and current.should_stop():
            restarted += 1
            # IPOP doubles the population each time, and BIPOP goes back to a small one in between.
            doublings = restarted if restarts == "ipop" else (restarted + 1) // 2 * (restarted % 2)
            current = optimiser([rng.random() for _ in range(size)], smallest * 2**doublings)
    current.reseed_rng(given.proposal_seed)
    while True:
        yield given.space.point(current.ask())


def sample_bayesian(given: SamplerInput) -> Iterator[Point]:
    """Bayesian optimisation with scikit-learn's Gaussian process. Optuna's would need torch."""
    settings, space, measured = (
        given.study.settings,
        given.space,
        given.measured[-_GP_TRIALS:],
    )
    if len(measured) < max(settings.get("initial", 10), 2):
        yield from sample_random(given)
        return
    import numpy
    from scipy.stats import norm
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    best_units, best = min(measured, key=lambda pair: pair[1])
    # A trial that is running or has failed counts as having the median loss, which keeps the model
    # from proposing the same place again.
    median_loss = float(numpy.median([loss for _, loss in measured]))
    lacking = [trial.params for trial in given.trials if given.loss(trial) is None]
    unknown = [(units, median_loss) for units in space.units(lacking)]
    inputs, losses = zip(*measured, *unknown[-_GP_TRIALS:], strict=True)
    size = len(best_units)
    kernel = kernels.ConstantKernel() * kernels.Matern(
        [0.3] * size, (0.01, 10), nu=2.5
    ) + kernels.WhiteKernel(1e-4, (1e-8, 1))
    model = GaussianProcessRegressor(kernel, normalize_y=True).fit(inputs, losses)
    rng = numpy.random.default_rng(given.proposal_seed)
    near = numpy.array(best_units) + rng.normal(0, 0.05, (_CANDIDATES // 4, size))
    points = [space.point(units) for units in (*rng.random((_CANDIDATES, size)), *near)]
    mean, spread = model.predict(space.units(points), return_std=True)
    gain = (best - mean) / numpy.maximum(spread, 1e-12)
    scores = {
        "ei": spread * (gain * norm.cdf(gain) + norm.pdf(gain)),
        "pi": norm.cdf(gain),
        "lcb": 1.96 * spread - mean,
    }
    yield from (
        points[index] for index in numpy.argsort(-scores[settings.get("acquisition", "ei")])
    )


SAMPLERS: Final[dict[str, Callable[[SamplerInput], Iterator[Point]]]] = {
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


def _ask(given: SamplerInput, sampler: Any, *, history: bool) -> Iterator[Point]:
    """Yield the points of an Optuna sampler. With `history` it is first told the trials so far.

    Optuna sees each range as 0 to 1, and `space` applies steps and distributions. Choices are
    passed as categories, so that Optuna assumes no order among them.
    """
    optuna, dimensions = _optuna(), given.space.dimensions
    kinds = optuna.distributions
    distributions = {
        name: kinds.CategoricalDistribution(range(len(each.choices)))
        if each.choices
        else kinds.FloatDistribution(0, 1)
        for name, each in dimensions.items()
    }
    from refloat_tuner.history import History

    storage, objective = History(distributions), given.study.objective
    trials = given.trials if history else []
    for trial, units in zip(trials, given.space.units([t.params for t in trials]), strict=True):
        if (losses := objective.losses(trial)) or trial.state == "running":
            params = {
                name: int(unit * len(each.choices)) if each.choices else unit
                for (name, each), unit in zip(dimensions.items(), units, strict=True)
            }
            storage.add(params, losses)
    directions = ["minimize"] * len(objective.criteria)
    study = optuna.create_study(storage=storage, sampler=sampler, directions=directions)
    while True:
        asked = study.ask(distributions).params
        yield {
            name: each.at(asked[name]) if each.choices else from_unit(each, asked[name])
            for name, each in dimensions.items()
        }

"""Refloat's TPE against Optuna's, whose model it is meant to be."""

import numpy
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.samplers._tpe.parzen_estimator import _ParzenEstimator

from refloat_tuner.parzen import Density, proposals

SPACE = {"x": FloatDistribution(0, 1), "kind": CategoricalDistribution(range(3))}
CHOICES = [0, 3]


def points(count, seed=0):
    rng = numpy.random.default_rng(seed)
    return numpy.column_stack([rng.random(count) ** 2, (rng.integers(3, size=count) + 0.5) / 3])


def for_optuna(rows):
    return {"x": rows[:, 0], "kind": numpy.floor(rows[:, 1] * 3)}


@pytest.mark.parametrize("prior_weight", [1, 0.2])
@pytest.mark.parametrize("count", [0, 1, 2, 24, 26, 300])
def test_the_density_is_optunas(count, prior_weight):
    usual = optuna.samplers.TPESampler()._parzen_estimator_parameters
    known, asked = points(count), points(50, seed=1)
    theirs = _ParzenEstimator(for_optuna(known), SPACE, usual._replace(prior_weight=prior_weight))
    ours = Density(known, CHOICES, prior_weight)
    assert ours.log_at(asked) == pytest.approx(theirs.log_pdf(for_optuna(asked)))


def test_points_are_drawn_as_often_as_the_density_says():
    density = Density(points(5), CHOICES, 1)
    drawn = density.draw(numpy.random.default_rng(0), 50_000)
    shares = numpy.histogram2d(*drawn.T, bins=(20, 3), range=[(0, 1)] * 2)[0] / len(drawn)
    middles = numpy.array([[(x + 0.5) / 20, (k + 0.5) / 3] for x in range(20) for k in range(3)])
    assert shares.ravel() == pytest.approx(numpy.exp(density.log_at(middles)) / 20, abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("multivariate", [False, True])
def test_the_proposals_are_spread_as_optunas_are(multivariate):
    from scipy.stats import ks_2samp

    known, theirs, ours = points(40), [], []
    losses = abs(known[:, 0] - 0.6) + known[:, 1] / 5
    trials = [
        optuna.trial.create_trial(
            params={"x": x, "kind": int(kind * 3)}, distributions=SPACE, value=loss
        )
        for (x, kind), loss in zip(known, losses, strict=True)
    ]
    for seed in range(200):
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=multivariate)
        (study := optuna.create_study(sampler=sampler)).add_trials(trials)
        asked = study.ask(SPACE).params
        theirs.append([asked["x"], (asked["kind"] + 0.5) / 3])
        ours.append(next(proposals(known, losses, CHOICES, {}, seed, multivariate=multivariate)))
    assert min(ks_2samp(ours, theirs).pvalue) > 0.01

import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.plan.search import Collector, Criterion, Dimension, Objective, Study, Trial, in_pages
from refloat.protocol.internal import ProposalRequest
from refloat_tuner.propose import answer, propose
from refloat_tuner.space import from_unit, key_of
from tests.support.examples import examples

PLANE = {"x": Dimension(min=-5, max=5), "y": Dimension(min=-5, max=5)}
FINITE = {"x": Dimension(min=0.1, max=0.3, step=0.1), "y": Dimension(choices=[1, True, "1"])}
ALGORITHMS = ["random", "grid", "tpe", "multivariate-tpe", "cmaes", "sobol", "bayesian"]


def bowl(point):
    return (point["x"] - 2) ** 2 + (point["y"] + 1) ** 2


def study_of(algorithm, space, **settings):
    return Study(
        space=space,
        algorithm=algorithm,
        settings=settings,
        objective=Objective(metric="loss", maximize=False),
        strategies={},
        collector=Collector(names=["loss"]),
    )


def search(algorithm, space, count, loss=bowl, seed=1, at_once=1, **settings):
    study, trials = study_of(algorithm, space, **settings), []
    while len(trials) < count and (new := propose(study, trials, at_once, seed)):
        for each in new:
            each.state, each.metrics = "succeeded", {"loss": loss(each.params)}
        trials += new
    return trials


def best(trials):
    return min(trial.metrics["loss"] for trial in trials)


@pytest.mark.parametrize(
    ("algorithm", "count"), [("tpe", 60), ("multivariate-tpe", 40), ("cmaes", 80), ("bayesian", 16)]
)
@pytest.mark.slow
def test_a_model_beats_chance(algorithm, count):
    def median(name):
        return statistics.median(best(search(name, PLANE, count, seed=seed)) for seed in range(3))

    assert median(algorithm) < median("random") / 2


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_finite_space_is_tried_once_and_then_ends(algorithm):
    trials = search(algorithm, FINITE, 100, lambda point: point["x"], at_once=4)
    assert len({key_of(trial.params) for trial in trials}) == len(trials) == 9
    assert {trial.params["x"] for trial in trials} == {0.1, 0.2, 0.3}


@pytest.mark.parametrize("algorithm", sorted({*ALGORITHMS} - {"grid"}))
def test_the_seed_alone_decides(algorithm):
    first, again, other = (search(algorithm, PLANE, 11, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("algorithm", ["random", "sobol"])
def test_points_that_are_made_ahead_are_those_that_would_come_one_by_one(algorithm):
    assert search(algorithm, PLANE, 8, at_once=8) == search(algorithm, PLANE, 8)


def test_an_answer_depends_on_its_request_and_on_no_earlier_one():
    def near(best_x):
        """The same points of the same search, as after a resume that has changed the losses."""
        points = ({"x": n / 30 - 5} for n in range(300))
        trials = [
            Trial(number=n, params=p, state="succeeded", metrics={"loss": abs(p["x"] - best_x)})
            for n, p in enumerate(points)
        ]
        about = {"run_id": "r", "run_uid": "u", "node_id": "t", "attempt": 1, "count": 1}
        study = study_of("tpe", {"x": PLANE["x"]})
        return answer(ProposalRequest(**about, study=study, trials=in_pages(trials))).points[0]["x"]

    first, other, again = near(-3), near(2), near(-3)
    assert first == again == pytest.approx(-3, abs=0.5)
    assert other == pytest.approx(2, abs=0.5)


def test_pbt_keeps_the_good_and_replaces_the_worst_by_children_of_the_best():
    trials = search("pbt", PLANE, 24, at_once=5, population=8, truncation=0.25)[:24]
    assert [each.parent for each in trials[:8]] == [None] * 8
    for start in (8, 16):
        ranked = sorted(trials[start - 8 : start], key=lambda each: each.metrics["loss"])
        for place, before in enumerate(ranked):
            child = trials[before.number + 8]
            if place < 6:
                assert (child.parent, child.params) == (before.number, before.params)
            else:
                assert trials[child.parent] in ranked[:2]
                assert child.params != trials[child.parent].params


def test_pbt_moves_a_parameter_that_has_few_values_to_the_next():
    space = {
        "x": Dimension(choices=list("abc")),
        "y": Dimension(min=1, max=3, step=1, integer=True),
    }
    study = study_of("pbt", space, population=40, truncation=0.5, resample=0)
    trials = [
        Trial(number=n, params={"x": "b", "y": 2}, state="succeeded", metrics={"loss": n})
        for n in range(40)
    ]
    children = propose(study, trials, 40, 1)[20:]
    assert {(t.params["x"], t.params["y"]) for t in children} == {
        ("a", 1),
        ("a", 3),
        ("c", 1),
        ("c", 3),
    }


def test_after_a_generation_that_failed_pbt_goes_on_from_the_best_of_the_one_before():
    trials = search("pbt", PLANE, 8, population=4)
    for each in trials[4:]:
        each.state, each.metrics = "failed", {}
    children = propose(study_of("pbt", PLANE, population=4), trials, 4, 1)
    assert [trials[each.parent].metrics["loss"] for each in children] == [best(trials[:4])] * 4


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=12), st.integers(1, 2))
def test_the_pareto_front_is_what_nothing_dominates(rows, more):
    further = [Criterion(metric="b", maximize=True), Criterion(metric="c", maximize=False)][:more]
    trials = [
        Trial(number=n, params={}, state="succeeded", metrics=dict(zip("abc", row, strict=True)))
        for n, row in enumerate(rows)
    ]
    losses = [(a, -b, c)[: more + 1] for a, b, c in rows]
    expected = {
        n
        for n, own in enumerate(losses)
        if not any(other != own and tuple(map(min, other, own)) == other for other in losses)
    }
    front = Objective(metric="a", maximize=False, further=further).pareto_front(trials)
    assert {each.number for each in front} == expected


def test_sobol_fills_each_quarter_alike():
    quarters = [(t.params["x"] < 0, t.params["y"] < 0) for t in search("sobol", PLANE, 16)]
    assert [quarters.count(each) for each in set(quarters)] == [4] * 4


def test_hyperband_gives_the_best_of_each_rung_more_budget():
    space = PLANE | {"epochs": Dimension(min=1, max=9, step=1, integer=True)}
    trials = search("hyperband", space, 100, budget="epochs", max_budget=9, eta=3, at_once=4)
    assert [t.params["epochs"] for t in trials] == [1] * 9 + [3] * 3 + [9] + [3] * 5 + [9] + [9] * 3
    assert bowl(trials[12].params) == best(trials[:9])


@examples(200)
@given(
    st.floats(0, 1),
    st.floats(1e-6, 1e3),
    st.floats(0, 1e3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 0.25, 3]),
)
def test_a_value_is_within_its_bounds_and_on_its_step(unit, low, width, log, normal, step):
    value = from_unit(Dimension(min=low, max=low + width, log=log, normal=normal, step=step), unit)
    assert low <= value <= low + width
    assert not step or (value - low) / step == pytest.approx(round((value - low) / step), abs=1e-6)


def test_the_distributions():
    assert from_unit(Dimension(min=1e-4, max=1, log=True), 0.5) == pytest.approx(0.01)
    assert from_unit(Dimension(min=0, max=6, normal=True), 0.8413) == pytest.approx(4, abs=0.01)

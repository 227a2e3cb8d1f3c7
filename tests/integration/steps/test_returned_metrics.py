"""The numbers that Python steps return are metrics, also if they have to be pickled."""

import pytest

from tests.support.pipelines import write

SOURCE = """
    import numpy
    import refloat

    @refloat.task
    def error():
        return numpy.mean([0.25, 0.75])

    @refloat.task
    def scores():
        return {"acc": numpy.float32(0.5), "f1": 0.8, "auc": float("nan"), "ok": numpy.True_}

    @refloat.pipeline
    def scored():
        return {"error": error(), "acc": scores()["acc"]}
"""


@pytest.mark.slow
async def test_numpys_numbers_and_their_neighbours_are_metrics(refloat):
    (folder := refloat.folder / "codebase").mkdir()
    run = await refloat.run(write(folder, SOURCE, "flow.py"))
    of_steps = {"error.result": 0.5, "scores.acc": 0.5, "scores.f1": 0.8, "scores.auc": None}
    assert run.metrics == {"error": 0.5, "acc": 0.5, **of_steps}, run.cause or run.problems

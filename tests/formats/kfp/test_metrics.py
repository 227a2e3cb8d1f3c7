"""What a component gives to `log_metric` becomes a metric of its node and of the run."""

import pytest

from tests.support.kfp import run_kfp

pytestmark = pytest.mark.slow


async def test_logged_metrics_are_the_runs_also_from_the_cache(refloat):
    made = await run_kfp(refloat, "metrics:scored")
    cached = await run_kfp(refloat, "metrics:scored")
    assert cached.node("score").cached_from == made.run_id
    assert made.metrics == cached.metrics == {"score.accuracy": 0.75, "score.loss": None}

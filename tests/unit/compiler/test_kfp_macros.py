"""KFP's macros in a submitted value are filled as its server fills them."""

import pytest

from refloat.plan.terms import evaluate
from refloat_compiler.compile import compile_source
from tests.support.kfp import compiled

RUN = {"uid": "u", "scheduled_at": "2027-03-04T17:06:07Z", "started_at": "2028-01-02T03:04:05Z"}


@pytest.mark.parametrize(
    ("given", "filled"),
    [
        ("a-[[ScheduledTime]]-[[CurrentTime]]", "a-20270304170607-20280102030405"),
        ("[[ScheduledTime.2006-01-02T15:04:05.000Z07:00]]", "2027-03-04T17:06:07.000Z"),
        ("[[ScheduledTime.Mon Jan _2 3:4PM -0700 MST]]", "Thu Mar  4 5:6PM +0000 UTC"),
        ("[[CurrentTime.Month_2006.01.02 %d January]]", "Month_2028.01.02 %d January"),
        ("{{$.scheduledTime.strftime('%F %s %%s')}}", "2027-03-04 1804179967 %s"),
        (
            "[[1, 2]] [[Other]] {{workflow.creationTimestamp}} [[CurrentTime.06]]",
            "[[1, 2]] [[Other]] 2028-01-02T03:04:05Z 28",
        ),
    ],
)
def test_a_macro_is_filled(given, filled):
    result = compile_source(compiled("served:says"), {"word": given})
    word = result.plan.graphs["main"].nodes["say"].inputs["word"]
    assert evaluate(word, {"params": result.params, "run": RUN}) == filled


@pytest.mark.parametrize(
    ("given", "named"),
    [("[[CurrentTime.3pm]]", "'pm'"), ("{{$.currentTime.strftime('%c')}}", "'%c'")],
)
def test_a_format_that_would_differ_is_refused(given, named):
    [problem] = compile_source(compiled("served:says"), {"word": given}).problems
    assert named in problem.message

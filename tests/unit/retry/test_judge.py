from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat import NodeFailed, NodeWaiting
from refloat.config.operator_file import OperatorConfig
from refloat.plan.model import RetryPolicy
from refloat.protocol.events import Facts
from refloat.protocol.internal import VerdictRequest
from refloat_retry.judge import backoff, judge

NOW = datetime(2030, 1, 1, tzinfo=UTC)
ABOUT = {"run_id": "r", "run_uid": "u", "node_id": "n", "attempt": 1, "seq": 7, "time": NOW}
EXIT_1 = Facts(stage="run", reason="Error", exit_code=1)
DELETED = Facts(stage="run", reason="PodDeleted")


def verdict(facts, user=0, system=0, waiting=False, **policy):
    event = NodeFailed(**ABOUT, finished_at=NOW, facts=facts)
    if waiting:
        event = NodeWaiting(**ABOUT, observed_at=NOW, facts=facts)
    return judge(
        VerdictRequest(
            run_id="r",
            event=event,
            policy=RetryPolicy(**policy),
            timeout=None,
            user_spent=user,
            system_spent=system,
        ),
        OperatorConfig(),
    )


def test_waits_grow_by_the_factor_up_to_the_cap():
    policy = {"limit": 6, "backoff": 10, "factor": 3, "max_backoff": 100}
    due = [verdict(EXIT_1, user=spent, **policy).retry_at for spent in range(7)]
    assert [(at - NOW).total_seconds() for at in due[:6]] == [10, 30, 90, 100, 100, 100]
    assert due[6] is None


@given(
    st.floats(0, 1e6),
    st.floats(1, 1000),
    st.floats(0, 1e6),
    st.floats(0, 1),
    st.integers(1, 10**6),
    st.floats(0, 1),
)
def test_a_wait_is_never_above_its_cap_or_below_zero(first, factor, cap, jitter, retry, chance):
    policy = RetryPolicy(backoff=first, factor=factor, max_backoff=cap, jitter=jitter)
    assert 0 <= backoff(policy, retry, chance) <= cap


def test_jitter_spreads_waits_but_a_repeated_request_is_answered_alike():
    policy = RetryPolicy(backoff=10, jitter=0.1)
    assert [backoff(policy, 1, chance) for chance in (0, 0.5, 1)] == pytest.approx([9, 10, 11])
    assert verdict(EXIT_1, limit=1, jitter=1) == verdict(EXIT_1, limit=1, jitter=1)


@pytest.mark.parametrize(
    ("facts", "user", "system", "expected"),
    [
        (EXIT_1, 0, 5, ("user", 1, True)),
        (EXIT_1, 1, 0, ("user", 1, False)),
        (DELETED, 1, 4, ("system", 5, True)),
        (DELETED, 0, 5, ("system", 5, False)),
        (Facts(stage="prepare", reason="InvalidSpec"), 0, 0, ("fatal", None, False)),
        (Facts(stage="run", reason="Interrupted"), 1, 5, ("system", None, True)),
        (Facts(stage="run", reason="NeverHeardOf"), 0, 0, ("system", 1, True)),
        (Facts(stage="run", reason="Stopped", stopped="timeout"), 0, 0, ("user", 1, True)),
    ],
)
def test_each_verdict_draws_on_its_own_budget(facts, user, system, expected):
    judged = verdict(facts, user, system, limit=1)
    assert (
        judged.verdict,
        judged.budget and judged.budget.spent,
        bool(judged.retry_at),
    ) == expected


def test_a_wait_has_a_deadline_unless_it_is_hopeless():
    missing = Facts(
        stage="start", reason="CreateContainerConfigError", message='secret "s" not found'
    )
    judged = verdict(missing, waiting=True)
    assert (judged.verdict, (judged.deadline - NOW).total_seconds(), judged.budget) == (
        "wait",
        60,
        None,
    )
    assert (
        verdict(Facts(stage="start", reason="InvalidImageName"), waiting=True).type == "WaitExpired"
    )

"""Facts and budgets in, a verdict out. The same request always gets the same verdict."""

import hashlib
import math
from datetime import timedelta
from typing import Final

from refloat.durations import format_duration
from refloat.events import Budget, Facts, FailureJudged, NodeWaiting
from refloat.messages import VerdictRequest, WaitExpired
from refloat.plan import RetryPolicy
from refloat_retry.rule import Rule
from refloat_retry.table import RULES

_SYSTEM_BACKOFF: Final = RetryPolicy(backoff=0.5, factor=2, max_backoff=30, jitter=0.2)


def judge(request: VerdictRequest) -> FailureJudged | WaitExpired:
    event, facts = request.event, request.event.facts
    rule = next(rule for rule in RULES if rule.matches(facts))
    about = event.model_dump(include={"run_id", "run_uid", "node_id", "attempt"})
    if isinstance(event, NodeWaiting) and rule.grace == 0:
        return WaitExpired(**about, rule=rule.name, judged_seq=event.seq)
    verdict = FailureJudged(
        **about,
        judged_seq=event.seq,
        verdict=rule.verdict,
        rule=rule.name,
        message=_message(request, rule),
        advice=facts.fix or rule.advice,
        evidence=_evidence(facts),
    )
    if isinstance(event, NodeWaiting):
        verdict.verdict, verdict.deadline = "wait", event.time + timedelta(seconds=rule.grace)
    elif rule.free:
        verdict.retry_at = event.time
    elif rule.verdict != "fatal":
        _charge(verdict, request)
    return verdict


def backoff(policy: RetryPolicy, retry: int, chance: float) -> float:
    """The wait before retry number `retry`, from 1. `chance` is between 0 and 1."""
    try:
        wait = policy.backoff * policy.factor ** (retry - 1)
    except OverflowError:
        wait = math.inf if policy.backoff else 0
    wait = min(wait, policy.max_backoff)
    return min(wait * (1 + policy.jitter * (2 * chance - 1)), policy.max_backoff)


def _charge(verdict: FailureJudged, request: VerdictRequest) -> None:
    """Grant a retry on the verdict's budget, if any of it is left."""
    if verdict.verdict == "user":
        policy, spent, limit = request.policy, request.user_spent, request.policy.limit
    else:
        policy, spent, limit = _SYSTEM_BACKOFF, request.system_spent, request.policy.system_limit
    if spent < limit:
        spent += 1
        # Drawn from the attempt's name, so that a redelivered request is answered alike.
        seed = hashlib.sha256(f"{verdict.run_uid}/{verdict.node_id}/{verdict.attempt}".encode())
        wait = backoff(policy, spent, int.from_bytes(seed.digest()[:4]) / 2**32)
        verdict.retry_at = request.event.time + timedelta(seconds=wait)
    verdict.budget = Budget(spent=spent, limit=limit)


def _message(request: VerdictRequest, rule: Rule) -> str:
    facts = request.event.facts
    if facts.stopped == "timeout":
        return f"timed out after {format_duration(request.timeout or 0)}"
    message = facts.message or rule.situation
    if facts.stopped == "wait" and rule.grace:
        return f"gave up after {format_duration(rule.grace)}: {message}"
    return message


def _evidence(facts: Facts) -> str:
    parts = {
        "stage": facts.stage,
        "reason": facts.reason,
        "HTTP": facts.http_status,
        "exit code": facts.exit_code,
        "disruption": facts.disruption,
    }
    return ", ".join(f"{label} {value}" for label, value in parts.items() if value is not None)

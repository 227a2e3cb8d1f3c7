"""Turns the facts of a failure and a task's budgets into a verdict.

This module does no I/O and reads no clock. The same request always gets the same verdict, so a
request that is delivered twice, or to two replicas, does no harm.
"""

import hashlib
import math
from dataclasses import replace
from datetime import timedelta
from typing import Final

from refloat.common.durations import format_duration
from refloat.common.errors import Refused
from refloat.common.problems import Invalid, Problem, quote, suggest
from refloat.config.operator_file import OperatorConfig
from refloat.plan.model import RetryPolicy
from refloat.plan.terms import evaluate
from refloat.protocol.events import Budget, Facts, FailureJudged, NodeFailed, NodeWaiting, Resources
from refloat.protocol.internal import Refusal, VerdictRequest, WaitExpired
from refloat_retry.builtin_rules import RULES
from refloat_retry.growth import grow
from refloat_retry.rule import Rule, overrides

_SYSTEM_BACKOFF: Final = RetryPolicy(backoff=0.5, factor=2, max_backoff=30, jitter=0.2)
"""The waits after `system` verdicts. A task's own backoff is meant for its own failures."""


def judge(request: VerdictRequest, config: OperatorConfig) -> FailureJudged | WaitExpired:
    """Judge a NodeFailed or a NodeWaiting.

    A waiting attempt gets a `wait` verdict with a deadline. If its rule allows no waiting, the
    answer is WaitExpired, on which the scheduler stops the attempt. That then fails with the same
    facts, and is judged again.
    """
    event, facts = request.event, request.event.facts
    rule = find_rule(facts, request.policy, config)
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
    elif rule.verdict == "user" and (reason := _why_ruled_out(request, rule)):
        verdict.advice = reason
    elif rule.verdict != "fatal":
        _grant_retry(verdict, request)
    if verdict.retry_at and (rule.avoids_host or rule.verdict == "system"):
        verdict.avoid_host = facts.host
    if verdict.retry_at and rule.grows in request.policy.growth:
        _grow(verdict, facts, request.policy, rule)
    return verdict


def find_rule(facts: Facts, policy: RetryPolicy, config: OperatorConfig) -> Rule:
    """Return the rule for these facts.

    The first built-in rule that matches is the base. The task's own rules, and then the operator's,
    may override its name, verdict, advice and grace period.
    """
    rule = next(rule for rule in RULES if rule.matches(facts, _growth_state(facts, policy, rule)))
    if rule.name in config.grace:
        rule = replace(rule, grace=config.grace[rule.name])
    for custom in () if rule.free else (*policy.rules, *config.rules):
        if overrides(custom, facts, rule):
            # A rule that says `fatal` means now, unless it says how long to wait.
            grace = 0 if custom.verdict == "fatal" else rule.grace
            return replace(
                rule,
                name=custom.name,
                verdict=custom.verdict,
                advice=custom.advice or rule.advice,
                grace=grace if custom.grace is None else custom.grace,
                at_submission=None,
            )
    return rule


def certain_problems(refusals: list[Refusal], config: OperatorConfig) -> list[Problem]:
    """Return those refusals of a dry run that no waiting would cure. They reject the run."""
    problems = []
    for refusal in refusals:
        rule = find_rule(refusal.facts, RetryPolicy(), config)
        certain = rule.grace == 0 or rule.at_submission == "certain"
        if rule.at_submission == "missing":
            certain = not refusal.may_be_created
        if certain and rule.verdict == "fatal":
            message, fix = refusal.facts.message, refusal.facts.fix or rule.advice
            problems.append(Problem(**refusal.origin.model_dump(), message=message, fix=fix))
    return problems


def check_config(config: OperatorConfig) -> None:
    """Refuse an operator's file that sets a grace period for a rule which does not exist."""
    names = [rule.name for rule in RULES]
    for name in config.grace.keys() - set(names):
        fix = suggest(name, names, "rules")
        raise Refused("invalid", f"REFLOAT_CONFIG: grace: there is no rule {quote(name)}. {fix}")


def backoff(policy: RetryPolicy, retry: int, draw: float) -> float:
    """Return the wait before retry number `retry`, from 1. `draw` is the jitter's, from 0 to 1."""
    try:
        wait = policy.backoff * policy.factor ** (retry - 1)
    except OverflowError:
        wait = math.inf if policy.backoff else 0
    wait = min(wait, policy.max_backoff)
    return min(wait * (1 + policy.jitter * (2 * draw - 1)), policy.max_backoff)


def _grow(verdict: FailureJudged, facts: Facts, policy: RetryPolicy, rule: Rule) -> None:
    """Give the next attempt more of what ran out, or say why it cannot have more."""
    setting = "retry.memory" if rule.grows == "memory" else "retry.disk"
    if facts.written_at == "":
        verdict.message += f"; {setting} cannot grow it, as the manifest does not set its size"
    elif facts.container and (more := _grown_resources(facts, policy, rule)):
        verdict.resize = {facts.written_at or facts.container: more}
        size = (more.requests | more.limits)[rule.grows or ""]
        verdict.message += f"; the next attempt gets {size}"
    else:
        verdict.message += f"; {setting} cannot grow it, as it has no amount to multiply"


def _grown_resources(facts: Facts, policy: RetryPolicy, rule: Rule) -> Resources | None:
    growth = policy.growth.get(rule.grows or "")
    return grow(facts.resources, rule.grows or "", growth) if growth and facts.resources else None


def _growth_state(facts: Facts, policy: RetryPolicy, rule: Rule) -> str | None:
    """Say whether the resource that ran out can grow further, or None if it is not set to grow."""
    had = facts.resources or Resources()
    has_amount = rule.grows in had.requests | had.limits and facts.written_at != ""
    if rule.grows not in policy.growth or not has_amount:
        return None
    return "left" if _grown_resources(facts, policy, rule) else "none"


def _why_ruled_out(request: VerdictRequest, rule: Rule) -> str:
    """Say why the policy's `condition` allows no retry, or return "" if it allows one."""
    event, condition = request.event, request.policy.condition
    if condition is None or not isinstance(event, NodeFailed):
        return ""
    seconds = (event.finished_at - (event.started_at or event.finished_at)).total_seconds()
    failure = event.facts.model_dump(mode="json")
    failure |= {"rule": rule.name, "seconds": seconds, "retries": request.user_spent}
    try:
        holds = evaluate(condition, {"failure": failure}) is True
    except Invalid as error:
        return f"Correct the condition for a retry: {error.message}."
    return "" if holds else f"The condition for a retry does not hold. {rule.advice}"


def _grant_retry(verdict: FailureJudged, request: VerdictRequest) -> None:
    """Set the time of the next attempt, if the budget for this verdict has any left."""
    if verdict.verdict == "user":
        policy, spent, limit = request.policy, request.user_spent, request.policy.limit
    else:
        policy, spent, limit = _SYSTEM_BACKOFF, request.system_spent, request.policy.system_limit
    if spent < limit:
        spent += 1
        # The jitter comes from the attempt's name, so a redelivered request gets the same answer.
        seed = hashlib.sha256(f"{verdict.run_uid}/{verdict.node_id}/{verdict.attempt}".encode())
        wait = backoff(policy, spent, int.from_bytes(seed.digest()[:4]) / 2**32)
        if (asked := request.event.facts.retry_after) is not None:
            wait = min(asked, request.policy.max_backoff)
        due, within = request.event.time + timedelta(seconds=wait), policy.within
        late = within and request.first_at and (due - request.first_at).total_seconds() > within
        verdict.retry_at, spent = (None, spent - 1) if late else (due, spent)
    verdict.budget = Budget(spent=spent, limit=limit)


def _message(request: VerdictRequest, rule: Rule) -> str:
    facts = request.event.facts
    if facts.stopped == "timeout":
        policy, now = request.policy, request.event.time
        spent = now - (request.first_at or now)
        if policy.stops_at_within and policy.within and spent.total_seconds() >= policy.within:
            return f"timed out {format_duration(policy.within)} after its first attempt"
        timed_out = f"timed out after {format_duration(request.timeout or 0)}"
        return "; ".join(filter(None, (timed_out, facts.message)))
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
        "container": facts.container,
        "host": facts.host,
        "log matches": " and ".join(map(quote, facts.log_matches)) or None,
    }
    return ", ".join(f"{label} {value}" for label, value in parts.items() if value is not None)

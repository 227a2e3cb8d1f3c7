"""Facts and budgets in, a verdict out. The same request always gets the same verdict."""

import hashlib
import math
from dataclasses import replace
from datetime import timedelta
from typing import Final

from refloat.common.durations import format_duration
from refloat.common.errors import Refused
from refloat.common.problems import Problem, quote, suggest
from refloat.config.operator_file import Config
from refloat.plan.model import RetryPolicy
from refloat.protocol.events import Budget, Facts, FailureJudged, NodeWaiting, Resources
from refloat.protocol.internal import Refusal, VerdictRequest, WaitExpired
from refloat_retry.builtin_rules import RULES
from refloat_retry.growth import grown
from refloat_retry.rule import Rule, applies

_SYSTEM_BACKOFF: Final = RetryPolicy(backoff=0.5, factor=2, max_backoff=30, jitter=0.2)


def judge(request: VerdictRequest, config: Config) -> FailureJudged | WaitExpired:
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
    elif rule.verdict != "fatal":
        _charge(verdict, request)
    if verdict.retry_at and (rule.moves or rule.verdict == "system"):
        verdict.avoid_host = facts.host
    if verdict.retry_at and facts.container and (more := _more(facts, request.policy, rule)):
        verdict.resize = {facts.container: more}
        size = (more.requests | more.limits)[rule.grows or ""]
        verdict.message += f"; the next attempt gets {size}"
    return verdict


def find_rule(facts: Facts, policy: RetryPolicy, config: Config) -> Rule:
    """The task's rules come first, then the operator's, then Refloat's."""
    rule = next(rule for rule in RULES if rule.matches(facts, _room(facts, policy, rule)))
    if rule.name in config.grace:
        rule = replace(rule, grace=config.grace[rule.name])
    for custom in () if rule.free else (*policy.rules, *config.rules):
        if applies(custom, facts, rule):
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


def certain_problems(refusals: list[Refusal], config: Config) -> list[Problem]:
    """Those refusals of a dry run that waiting will not mend."""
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


def check_config(config: Config) -> None:
    names = [rule.name for rule in RULES]
    for name in config.grace.keys() - set(names):
        fix = suggest(name, names, "rules")
        raise Refused("invalid", f"REFLOAT_CONFIG: grace: there is no rule {quote(name)}. {fix}")


def backoff(policy: RetryPolicy, retry: int, chance: float) -> float:
    """The wait before retry number `retry`, from 1. `chance` is between 0 and 1."""
    try:
        wait = policy.backoff * policy.factor ** (retry - 1)
    except OverflowError:
        wait = math.inf if policy.backoff else 0
    wait = min(wait, policy.max_backoff)
    return min(wait * (1 + policy.jitter * (2 * chance - 1)), policy.max_backoff)


def _more(facts: Facts, policy: RetryPolicy, rule: Rule) -> Resources | None:
    growth = policy.growth.get(rule.grows or "")
    return grown(facts.resources, rule.grows or "", growth) if growth and facts.resources else None


def _room(facts: Facts, policy: RetryPolicy, rule: Rule) -> str | None:
    had = facts.resources or Resources()
    if rule.grows not in policy.growth or rule.grows not in had.requests | had.limits:
        return None
    return "left" if _more(facts, policy, rule) else "none"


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
        if (asked := request.event.facts.retry_after) is not None:
            wait = min(asked, request.policy.max_backoff)
        due, within = request.event.time + timedelta(seconds=wait), policy.within
        late = within and request.first_at and (due - request.first_at).total_seconds() > within
        verdict.retry_at, spent = (None, spent - 1) if late else (due, spent)
    verdict.budget = Budget(spent=spent, limit=limit)


def _message(request: VerdictRequest, rule: Rule) -> str:
    facts = request.event.facts
    if facts.stopped == "timeout":
        policy, spent = (
            request.policy,
            request.event.time - (request.first_at or request.event.time),
        )
        if policy.stops_at_within and policy.within and spent.total_seconds() >= policy.within:
            return f"timed out {format_duration(policy.within)} after its first attempt"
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
        "container": facts.container,
        "host": facts.host,
        "log matches": " and ".join(map(quote, facts.log_matches)) or None,
    }
    return ", ".join(f"{label} {value}" for label, value in parts.items() if value is not None)

"""Reads a `retryStrategy` as a `RetryPolicy`.

Argo's failures count against the `user` budget, and its errors against the `system` budget.
"""

import re
from functools import partial
from typing import Final

from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid
from refloat.documents.fields import Place, number
from refloat.plan.model import CustomRule, RetryPolicy
from refloat.plan.terms import FirstOf, IfPresent, Join, Read, Term, apply, text_operator
from refloat_compiler.frontends.argo.fields import read_fields
from refloat_compiler.frontends.argo.functions import choose
from refloat_compiler.frontends.argo.results import equal
from refloat_compiler.frontends.argo.scope import Scope, as_variables
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import choice, text

_UNLIMITED: Final = 1_000_000
"""The limit that stands for none. Argo retries for ever if a strategy sets no limit."""
_DAY: Final = 86_400
"""The longest wait in seconds, if the backoff has no `cap`."""
_POLICIES: Final = choice("OnFailure", "OnError", "Always", "OnTransientError")


def read_retry(
    place: Place, scope: Scope, context: CompileContext, *, is_leaf: bool
) -> RetryPolicy:
    fields = read_fields(
        place, ("limit", "retryPolicy", "expression", "backoff", "affinity"), context
    )
    limit = scope.read_static(fields.get("limit"), number("int", 0, _UNLIMITED, "It is 0 or more."))
    covers = scope.read_static(fields.get("retryPolicy"), _POLICIES)
    covers = covers or ("Always" if "expression" in fields else "OnFailure")
    policy = RetryPolicy(backoff=1 if limit is None else 0, factor=1)
    limit = _UNLIMITED if limit is None else limit
    policy.limit = limit if covers in ("OnFailure", "Always") else 0
    if covers != "OnFailure":
        policy.system_limit = max(policy.system_limit, limit)
    backoff = read_fields(
        fields.get("backoff"), ("duration", "factor", "cap", "maxDuration"), context
    )
    policy.backoff = scope.read_static(backoff.get("duration"), parse_duration) or policy.backoff
    policy.factor = (
        scope.read_static(backoff.get("factor"), number("float", 0, 1000, "It is 1 or more.")) or 1
    )
    policy.max_backoff = scope.read_static(backoff.get("cap"), parse_duration) or max(
        _DAY, policy.backoff
    )
    policy.within = scope.read_static(backoff.get("maxDuration"), parse_duration)
    policy.stops_at_within = policy.within is not None
    if "affinity" in fields:
        context.note(
            fields["affinity"], "a retry prefers another node only if the node was at fault"
        )
    expression = fields["expression"] if text(place, "expression") else None
    if re.search(r"message|duration|retries", text(expression)):
        policy.condition = scope.read_static(expression, partial(_condition, is_leaf=is_leaf))
    elif codes := scope.read_static(expression, lambda t: _codes_not_retried(t, scope)):
        advice = "The template's retryStrategy.expression rules out a retry."
        policy.rules = [
            CustomRule(name="retry-expression", verdict="fatal", exit_codes=codes, advice=advice)
        ]
    if 0 < policy.limit < _UNLIMITED:
        # Refloat takes 126 and 127 for a command that cannot run, and gives up. Argo retries any
        # code.
        policy.rules.append(CustomRule(name="exit-code", verdict="user", exit_codes=[126, 127]))
    return policy


def _condition(source: str, *, is_leaf: bool) -> Term:
    """The strategy's `expression`, which sees a failure in the words that Argo has for it."""

    def fact(key: str) -> Term:
        return Read(address=("failure", key))

    code, container = fact("exit_code"), FirstOf(options=[fact("container"), "main"])
    exited = Join(parts=[container, ": ", fact("reason"), " (exit code ", code, ")"])
    message = IfPresent(test=code, then=exited, otherwise=fact("message"))
    late = "Pod was active on the node longer than the specified deadline"
    variables: dict[str, Term] = {
        "retries": text_operator("text", fact("retries")),
        "lastRetry.exitCode": text_operator("text", FirstOf(options=[code, "-1"])),
        "lastRetry.status": choose(equal(fact("rule"), "bad-output"), "Error", "Failed"),
        "lastRetry.message": choose(equal(fact("stopped"), "timeout"), late, message),
    }
    if is_leaf:
        variables["lastRetry.duration"] = text_operator("text", apply("int", fact("seconds")))
    return text_operator("truth", Scope().extended(as_variables(variables)).expression(source))


def _codes_not_retried(source: str, scope: Scope) -> list[int]:
    """The exit codes for which the strategy's `expression` is false, found by trying all 255."""
    codes = []
    for code in range(1, 256):
        last = as_variables({"lastRetry.exitCode": str(code), "lastRetry.status": "Failed"})
        if not isinstance(
            again := scope.static_value(scope.extended(last).expression(source)), bool
        ):
            raise Invalid(
                "this does not give true or false at submission",
                "Compare asInt(lastRetry.exitCode).",
            )
        if not again:
            codes.append(code)
    return codes

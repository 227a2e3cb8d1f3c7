"""Converts a KFP task's `retryPolicy`, which the SDK's `set_retry` writes, to Refloat's own.

KFP has one retry count for all failures, and Refloat has two budgets. The count becomes the `user`
budget, unless the policy covers only errors of the platform. It also becomes the `system` budget,
if it is larger than that budget's default.
"""

from typing import Final

from refloat.common.durations import parse_duration
from refloat.common.values import from_text
from refloat.documents.fields import Place
from refloat.plan.model import RetryPolicy

_POLICIES: Final = {
    # Whether the policy retries a task that exited with an error.
    "POLICY_UNSPECIFIED": True,
    "POLICY_ALWAYS": True,
    "POLICY_ON_FAILURE": True,
    "POLICY_ON_ERROR": False,
    "POLICY_ON_TRANSIENT_ERROR": False,
}


def read_retry(place: Place) -> RetryPolicy:
    known = ("maxRetryCount", "backoffDuration", "backoffFactor", "backoffMaxDuration", "policy")
    fields, policy = place.fields(known), RetryPolicy(backoff=0)
    if count := fields.get("maxRetryCount"):
        policy.limit = max(count.read(lambda number: from_text(number, "int")) or 0, 0)
    if backoff := fields.get("backoffDuration"):
        policy.backoff = backoff.read(parse_duration) or 0
    if factor := fields.get("backoffFactor"):
        policy.factor = factor.read(lambda number: from_text(number, "float")) or policy.factor
        if policy.factor < 0:
            factor.problem("the factor is negative", "Use 1 or more.")
    if cap := fields.get("backoffMaxDuration"):
        policy.max_backoff = cap.read(parse_duration) or policy.max_backoff
    policy.system_limit = max(policy.system_limit, policy.limit)
    if "policy" in fields and not _POLICIES.get(
        fields["policy"].choice(_POLICIES, "policies") or ""
    ):
        policy.limit = 0
    return policy

"""Reads the fields that must be static: `retry`, timeouts, parallelism and switches.

The plan holds these as plain values and not as terms, so their expressions may read only
parameters.
"""

from collections.abc import Callable
from typing import Final

from refloat.common.durations import parse_duration
from refloat.common.quantities import check_quantity
from refloat.common.values import from_text
from refloat.config.retry_rules import read_rules
from refloat.documents.fields import Place
from refloat.plan.model import Growth, RetryPolicy
from refloat_compiler.frontends.common.fields import number
from refloat_compiler.frontends.native.scope import Scope

_COUNT: Final = number("int", 0, 1_000_000, "It counts retries: from 0 to 1000000.")
_READERS: Final[dict[str, Callable[[str], float]]] = {
    "limit": _COUNT,
    "system_limit": _COUNT,
    "backoff": parse_duration,
    "factor": number("float", 1, 1000, "It multiplies each wait: from 1 to 1000."),
    "max_backoff": parse_duration,
    "jitter": number("float", 0, 1, "It is a share of the wait: from 0 to 1."),
}
_PARALLELISM: Final = number("int", 1, 1_000_000, "It is 1 or more. For no limit, leave it out.")
_GROWN: Final = {"memory": "memory", "disk": "ephemeral-storage"}
"""The fields of `retry` that grow a size, each with its Kubernetes resource name."""
_GROWTH_FACTOR: Final = number("float", 1.01, 1000, "It multiplies the size: from 1.01 to 1000.")
RETRY_FIELDS: Final = (*_READERS, "rules", *_GROWN)


def read_retry(fields: dict[str, Place], scope: Scope) -> RetryPolicy | None:
    if not fields:
        return None
    values = {
        n: scope.read_static(place, _READERS[n]) for n, place in fields.items() if n in _READERS
    }
    policy = RetryPolicy.model_validate({k: v for k, v in values.items() if v is not None})
    # The default cap must not shorten a longer `backoff` that the user wrote.
    if "max_backoff" not in fields:
        policy.max_backoff = max(policy.max_backoff, policy.backoff)
    if "rules" in fields:
        policy.rules = read_rules(fields["rules"], "task")
    for name in fields.keys() & _GROWN.keys():
        policy.growth[_GROWN[name]] = _read_growth(fields[name], _GROWN[name], scope)
        if "limit" not in fields:
            fields[name].problem("growing takes a retry, and there are none", "Set retry.limit.")
    return policy


def _read_growth(place: Place, resource: str, scope: Scope) -> Growth:
    def quantity(text: str) -> str:
        check_quantity(resource, text)
        return text

    fields = place.fields(("factor", "max"))
    if "max" not in fields:
        place.problem("growth needs a cap", "Write {factor: 2, max: 16Gi}.")
    factor = scope.read_static(fields["factor"], _GROWTH_FACTOR) if "factor" in fields else None
    cap = scope.read_static(fields["max"], quantity) if "max" in fields else None
    return Growth(factor=factor or 2, max=cap or "0")


def read_parallelism(place: Place | None, scope: Scope) -> int | None:
    return int(scope.read_static(place, _PARALLELISM) or 1) if place else None


def read_bool(place: Place | None, scope: Scope) -> bool:
    return bool(place and scope.read_static(place, lambda text: from_text(text, "bool")))


def read_timeout(place: Place, scope: Scope) -> float | None:
    seconds = scope.read_static(place, parse_duration)
    if seconds == 0:
        place.problem("a limit of zero would stop everything", "For no limit, leave it out.")
    return seconds

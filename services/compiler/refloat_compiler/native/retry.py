"""A task's `retry` and `timeout`."""

from collections.abc import Callable
from typing import Final

from refloat.durations import parse_duration
from refloat.plan import RetryPolicy
from refloat.problems import Invalid, quote
from refloat.values import ValueType, from_text
from refloat_compiler.native.templates import Scope
from refloat_compiler.reader import Place


def _number(kind: ValueType, low: float, high: float, fix: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        number: float = from_text(text, kind)
        if not low <= number <= high:
            raise Invalid(f"{quote(text)} is out of range", fix)
        return number

    return read


_COUNT: Final = _number("int", 0, 1_000_000, "It counts retries: from 0 to 1000000.")
_READERS: Final[dict[str, Callable[[str], float]]] = {
    "limit": _COUNT,
    "system_limit": _COUNT,
    "backoff": parse_duration,
    "factor": _number("float", 1, 1000, "It multiplies each wait: from 1 to 1000."),
    "max_backoff": parse_duration,
    "jitter": _number("float", 0, 1, "It is a share of the wait: from 0 to 1."),
}
FIELDS: Final = tuple(_READERS)


def read_retry(fields: dict[str, Place], scope: Scope) -> RetryPolicy:
    values = {name: scope.known(place, _READERS[name]) for name, place in fields.items()}
    policy = RetryPolicy.model_validate({k: v for k, v in values.items() if v is not None})
    if "max_backoff" not in fields:  # A cap that nobody asked for must not shorten the first wait.
        policy.max_backoff = max(policy.max_backoff, policy.backoff)
    return policy


def read_timeout(place: Place, scope: Scope) -> float | None:
    seconds = scope.known(place, parse_duration)
    if seconds == 0:
        place.problem("a timeout of zero would stop every attempt", "For no limit, leave it out.")
    return seconds

"""Reads the settings of a task, which a pipeline and the operator's file write in the same way.

A pipeline may compute a setting from its parameters, and the operator's file may not. So the
functions here take a `ReadScalar`, which gives them the value of a scalar.
"""

import re
from collections.abc import Callable, Mapping
from typing import Final, Literal, TypeAlias

from refloat.common.durations import parse_duration
from refloat.common.model import Json
from refloat.common.problems import Invalid, count, quote, suggest
from refloat.common.quantities import check_quantity
from refloat.common.values import from_text
from refloat.config.retry_rules import read_rules
from refloat.documents.fields import Place, number
from refloat.plan.model import Growth, PoolUse, RetryPolicy, Reuse, Secret

ReadScalar: TypeAlias = Callable[[Place, Callable[[str], Json]], Json]
"""Converts a scalar's text, as `Place.read` does. It gives None after reporting a problem."""

CONTAINER_SETTINGS: Final = ("image", "env", "resources", "pod", "checkpoint", "files", "packages")
SETTINGS: Final = (
    *CONTAINER_SETTINGS,
    "retry",
    "timeout",
    "interruptible",
    "cache",
    "pool",
    "reuse",
)
POOL_UNITS: Final = number("int", 1, 1_000_000, "It counts units: from 1 to 1000000.")
RESOURCES: Final = {
    "cpu": ("cpu", ("requests",)),
    "memory": ("memory", ("requests", "limits")),
    "disk": ("ephemeral-storage", ("requests", "limits")),
    "gpu": ("nvidia.com/gpu", ("limits",)),
}
"""For each short name, the Kubernetes resource, and whether it sets the request or the limit."""
_NOT_RESOURCES: Final = dict.fromkeys(
    ("requests", "limits"), "Write resources: {cpu: 1, memory: 4Gi}; memory sets both."
)

_COUNT: Final = number("int", 0, 1_000_000, "It counts retries: from 0 to 1000000.")
_READERS: Final[dict[str, Callable[[str], float]]] = {
    "limit": _COUNT,
    "system_limit": _COUNT,
    "backoff": parse_duration,
    "factor": number("float", 1, 1000, "It multiplies each wait: from 1 to 1000."),
    "max_backoff": parse_duration,
    "jitter": number("float", 0, 1, "It is a share of the wait: from 0 to 1."),
}
_GROWN: Final = {"memory": "memory", "disk": "ephemeral-storage"}
"""The fields of `retry` that grow a size, each with its Kubernetes resource name."""
_GROWTH_FACTOR: Final = number("float", 1.01, 1000, "It multiplies the size: from 1.01 to 1000.")
_REUSE: Final[dict[str, Callable[[str], float]]] = {
    "idle": parse_duration,
    "workers": number("int", 1, 1000, "It counts workers: from 1 to 1000."),
}
CHECKPOINT_EVERY: Final = 300
"""The default number of seconds between saves of a checkpoint."""

_VARIABLE: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_SECRET: Final = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_SECRET_KEY: Final = re.compile(r"(?!\.$|\.\.)[A-Za-z0-9._-]{1,253}")
_SET_BY_REFLOAT: Final = (
    "REFLOAT_RUN_ID",
    "REFLOAT_NODE_ID",
    "REFLOAT_ATTEMPT",
    "REFLOAT_OUTPUTS",
    "REFLOAT_FAILURE",
    "REFLOAT_CHECKPOINT",
)
_MAPS_OF_TEXT: Final = ("labels", "annotations", "nodeSelector", "matchLabels", "stringData")


def resource_fields(place: Place) -> dict[str, Place]:
    """The entries of `resources`, which have short names or are devices such as `vendor/name`."""
    extended = [name for name in place.entries() if "/" in name]
    return place.fields([*RESOURCES, *extended], _NOT_RESOURCES)


def kubernetes_resource(name: str) -> tuple[str, tuple[str, ...]]:
    """For an entry of `resources`, its name in Kubernetes, and the sides that it sets."""
    return RESOURCES.get(name, (name, ("limits",)))


def retry_fields(place: Place) -> dict[str, Place]:
    """The fields of `retry`. `retry: 3` is short for its limit."""
    return place.fields((*_READERS, "rules", *_GROWN)) if place.is_mapping else {"limit": place}


def read_retry(fields: dict[str, Place], read: ReadScalar) -> RetryPolicy | None:
    if not fields:
        return None
    values = {n: read(place, _READERS[n]) for n, place in fields.items() if n in _READERS}
    policy = RetryPolicy.model_validate({k: v for k, v in values.items() if v is not None})
    # The default cap must not shorten a longer `backoff` that the user wrote.
    if "max_backoff" not in fields:
        policy.max_backoff = max(policy.max_backoff, policy.backoff)
    if "rules" in fields:
        policy.rules = read_rules(fields["rules"], "task")
    for name in fields.keys() & _GROWN.keys():
        policy.growth[_GROWN[name]] = _read_growth(fields[name], _GROWN[name], read)
        if "limit" not in fields:
            fields[name].problem("growing takes a retry, and there are none", "Set retry.limit.")
    return policy


def _read_growth(place: Place, resource: str, read: ReadScalar) -> Growth:
    def quantity(text: str) -> str:
        check_quantity(resource, text)
        return text

    fields = place.fields(("factor", "max"))
    if "max" not in fields:
        place.problem("growth needs a cap", "Write {factor: 2, max: 16Gi}.")
    factor = read(fields["factor"], _GROWTH_FACTOR) if "factor" in fields else None
    cap = read(fields["max"], quantity) if "max" in fields else None
    return Growth(factor=factor or 2, max=cap or "0")


def read_bool(place: Place | None, read: ReadScalar) -> bool:
    return bool(place and read(place, lambda text: from_text(text, "bool")))


def read_timeout(place: Place, read: ReadScalar) -> float | None:
    seconds: float | None = read(place, parse_duration)
    if seconds == 0:
        place.problem("a limit of zero would stop everything", "For no limit, leave it out.")
    return seconds


def read_pool(place: Place, read: ReadScalar, sizes: Mapping[str, int] | None) -> list[PoolUse]:
    """`pool: gpu` is short for one unit of it. `sizes` are the operator's, if they are known."""
    fields = place.fields(("name", "units")) if place.is_mapping else {"name": place}
    if "name" not in fields:
        place.problem("the pool has no name", "Write {name: gpu, units: 2}.")
    name = read(fields["name"], str) if "name" in fields else None
    units = (read(fields["units"], POOL_UNITS) if "units" in fields else None) or 1
    if name is None:
        return []
    if sizes is not None and name not in sizes:
        fix = f"Add `pools: {{{name[:60]}: 1}}` to the operator's file."
        fix = f"{suggest(name, sizes, 'pools')} {fix}" if sizes else fix
        fields["name"].problem(f"there is no pool {quote(name)}", fix)
    elif sizes is not None and units > sizes[name]:
        message = f"the pool {name} has only {count(sizes[name], 'unit')}"
        fields["units"].problem(message, "Ask for fewer, or enlarge it in the operator's file.")
    return [PoolUse(name=name, units=units)]


def read_checkpoint(place: Place, read: ReadScalar) -> float | None:
    """The seconds between saves, or None if the task has no checkpoint."""
    if not place.is_mapping:
        return CHECKPOINT_EVERY if read_bool(place, read) else None
    if (every := place.fields(("every",)).get("every")) is None:
        return CHECKPOINT_EVERY
    seconds: float | None = read(every, parse_duration)
    if seconds == 0:
        every.problem("the interval is zero", "Give a duration, such as 5m.")
    return seconds


def read_reuse(place: Place, read: ReadScalar) -> Reuse | Literal[False]:
    if not place.is_mapping and (text := place.text() or "").isdecimal():
        fix = f"Write true, or {{workers: {text}}}." if text.strip("0") else "Write false."
        place.problem("a number is not enough", fix)
        return False
    if not place.is_mapping:
        return read_bool(place, read) and Reuse()
    found = {name: read(each, _REUSE[name]) for name, each in place.fields(_REUSE).items()}
    return Reuse(**{name: value for name, value in found.items() if value is not None})


def check_variable(name: str, place: Place) -> None:
    if not _VARIABLE.fullmatch(name):
        place.problem(f"{quote(name)} is not a variable name", "Use letters, digits and _.")
    elif name in _SET_BY_REFLOAT:
        place.problem(f"{name} is set by Refloat", "Use another name.")


def read_secret(place: Place, read: ReadScalar) -> Secret | None:
    fields = place.fields(("secret", "key"))
    if len(fields) < 2:
        place.problem("a secret needs its name and a key", "Write {secret: name, key: key}.")
        return None
    return Secret(
        name=read(fields["secret"], _secret_name) or "", key=read(fields["key"], _secret_key) or ""
    )


def _secret_name(text: str) -> str:
    if not _SECRET.fullmatch(text):
        raise Invalid(f"{quote(text)} is not a secret's name", "Use a-z, digits, - and dots.")
    return text


def _secret_key(text: str) -> str:
    if not _SECRET_KEY.fullmatch(text):
        raise Invalid(f"{quote(text)} is not a secret's key", "Use letters, digits, _, - and dots.")
    return text


def is_text_field(keys: tuple[str, ...]) -> bool:
    """Whether a number or a bool in this field of a manifest must be sent as a string.

    In `keys`, `*` is any list index.
    """
    if keys == ("metadata", "name") or keys[-3:] == ("containers", "*", "name"):
        return True
    if keys[-3:-1] in (("resources", "requests"), ("resources", "limits")):
        return True
    in_list = keys[-3:] in (("env", "*", "value"), ("tolerations", "*", "value"))
    return in_list or (len(keys) > 1 and keys[-2] in _MAPS_OF_TEXT)

"""The built-in functions that an `Apply` term can call.

They express what other formats mean and CEL cannot say. For example, KFP compares a number with
text, which in CEL is always false.

Plans are stored in journals and refer to these functions by name. So a function is never removed
and never changes its meaning. New behaviour needs a new name.
"""

import operator
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import artifact, from_text, shown, to_text, whole_numbers
from refloat.expressions import cel, python_values
from refloat.expressions.jsonpath import COMPARISONS
from refloat.expressions.text_operators import OPERATORS, apply_operator
from refloat.plan.manifests import merge
from refloat.plan.remotes import relocated


def flatten(value: Json) -> list[Json]:
    """Return the values in nested lists as one flat list. Any other value gives a list of one."""
    if not isinstance(value, list):
        return [value]
    return [leaf for item in value for leaf in flatten(item)]


def _parse_if_text(value: Json) -> Json:
    return from_text(value, "json") if isinstance(value, str) else value


def _field(value: Json, key: str) -> Json:
    if not isinstance(value, dict) or key not in value:
        fix = suggest(key, value, "keys") if isinstance(value, dict) else "Only a map has keys."
        raise Invalid(f"{quote(value)} has no key {quote(key)}", fix)
    return value[key]


def _part(value: Json, *path: str | int) -> Json:
    """Select from a value that may have the tags of refloat/steps/flyte/literals.py."""
    while isinstance(value, dict) and value.keys() & {"$type", "$struct"}:
        value = value.get("$struct", value.get("value"))
    if isinstance(value, dict) and "$stored" in value:
        fix = "Pass it whole to a task, which can select from it or split it."
        raise Invalid("the output is above 1 MiB, so a workflow cannot look into it", fix)
    if not path:
        return value
    key, *rest = path
    if isinstance(value, list) and isinstance(key, int):
        if not -len(value) <= key < len(value):
            raise Invalid(
                f"there is no item {key} among {len(value)}", "Check what the task returns."
            )
        found = value[key]
    elif isinstance(value, dict) and "$items" in value:
        found = _field({str(each): item for each, item in value["$items"]}, str(key))
    else:
        found = _field(value, str(key))
    return _part(found, *rest) if rest else found


def _fail(message: str) -> Json:
    raise Invalid(
        message, "The pipeline itself asks to fail here. Check the values that lead to it."
    )


def _compare(left: Json, comparison: str, right: Json) -> bool:
    """Compare two values. Text that is compared with a number or a bool is first parsed as one.

    That is needed because some formats pass every value as text.
    """
    pair = [left, right]
    for index, other in ((0, right), (1, left)):
        if isinstance(pair[index], str) and isinstance(other, int | float):
            with suppress(Invalid):
                pair[index] = from_text(pair[index], "bool" if isinstance(other, bool) else "float")
    try:
        return bool(COMPARISONS[comparison](*pair))
    except TypeError:
        raise Invalid(f"cannot tell whether {quote(left)} {comparison} {quote(right)}") from None


def _imported_uri(value: Json) -> Json:
    """Return the URI of an artifact that is in a bucket outside the content store, or else None.

    For a list of artifacts, the result is a list.
    """
    if isinstance(value, list):
        return [_imported_uri(item) for item in value]
    uri = (value.get("uri") if isinstance(value, dict) else None) or ""
    return uri if re.match(r"(s3|minio|gs)://(?!.*/content/[0-9a-f]{64}/)", uri) else None


def _format_time(time: str, layout: str) -> str:
    """Write a time of ISO 8601 by strftime's rules. The system's own `%s` would ignore its zone."""
    moment = datetime.fromisoformat(time)
    return re.sub(
        r"%-?.",
        lambda part: str(int(moment.timestamp())) if part[0] == "%s" else moment.strftime(part[0]),
        layout,
    )


def _to_float(value: Json) -> float:
    if isinstance(value, int | float):
        return float(value)
    return float(from_text(to_text(value), "float"))


FUNCTIONS: Final[dict[str, Callable[..., Json]]] = {
    "list": lambda *items: list(items),
    # The arguments are keys and values in turn.
    "map": lambda *flat: {
        to_text(whole_numbers(k)): v for k, v in zip(flat[::2], flat[1::2], strict=True)
    },
    "flatten": flatten,
    "zip": python_values.zipped,
    "parsed": _parse_if_text,
    "field": _field,
    "part": _part,
    "fail": _fail,
    "shown": shown,
    "compare": _compare,
    "not": operator.not_,
    "all": lambda *values: all(values),
    "int": lambda value: value if type(value) is int else int(_to_float(value)),
    "float": _to_float,
    "or_null": lambda value: value or None,
    "artifact": artifact,
    "imported_uri": _imported_uri,
    "format_time": _format_time,
    "relocated": relocated,
    "basename": lambda path: str(path).rstrip("/").rpartition("/")[2],
    # The same text always gives the same UUID.
    "uuid": lambda text: str(uuid.uuid5(uuid.NAMESPACE_URL, text)),
    "cel": cel.evaluate,
    "merge": merge,
    # The text operators. Stored plans name them with this prefix.
    **{f"loosely.{name}": partial(apply_operator, name) for name in OPERATORS},
}

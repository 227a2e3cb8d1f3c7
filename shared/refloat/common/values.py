"""The types of parameters and outputs, and how their values become text and back."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Literal, TypeAlias

from pydantic_core import from_json

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote

ValueType: TypeAlias = Literal["str", "int", "float", "bool", "list", "map", "json"]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}(?:_[0-9]{3})*")
_DESCRIPTION_AND_FIX: dict[ValueType, tuple[str, str]] = {
    "str": ("text", "Put it in quotes."),
    "int": ("an int", "Write a whole number, such as 3."),
    "float": ("a float", "Write a finite number, such as 0.5 or 1e-3."),
    "bool": ("a bool", "Write true or false."),
    "list": ("a list", 'Write a JSON list, such as [1, "a"].'),
    "map": ("a map", 'Write a JSON object, such as {"a": 1}.'),
    "json": ("JSON", 'Write JSON, such as [1, 2], {"a": 1} or "text".'),
}


def to_text(value: Json) -> str:
    """A value as it appears in an argument: text as it is, anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def from_text(text: str, kind: ValueType) -> Json:
    """Read what a person typed or a task wrote."""
    if kind == "str":
        return text
    word = text.strip()
    if kind == "bool" and (word.lower() in _BOOLEANS or word in ("0", "1")):
        return _BOOLEANS.get(word.lower(), word == "1")
    if kind == "int" and _INTEGER.fullmatch(word):
        return int(word)
    try:
        value = float(word) if kind in ("int", "float") else from_json(word, allow_inf_nan=False)
        if kind == "int" and 2**53 <= abs(value) < 1e308:
            # A float this large has lost its last digits, so the text is parsed again exactly.
            value = int(Decimal(word))
        return conform(value, kind)
    except ValueError:
        raise _mismatch(text, kind) from None


def conform(value: Json, kind: ValueType) -> Json:
    """`value` as a `kind`. Numbers convert where nothing is lost; nothing else does."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and abs(value) < 1e308:
        if kind == "float":
            return float(value)
        if kind == "int" and value == int(value):
            return int(value)
    elif type(value) is {"str": str, "bool": bool, "list": list, "map": dict}.get(kind):
        return check_json(value)
    if kind == "json":
        return check_json(value)
    raise _mismatch(value, kind)


def type_of(value: Json) -> ValueType:
    kinds: dict[type, ValueType] = {
        str: "str", int: "int", float: "float", bool: "bool", list: "list", dict: "map",
    }  # fmt: skip
    return kinds.get(type(value), "json")


def check_json(value: Json, depth: int = 0) -> Json:
    """Return `value` if it would come back from a journal unchanged."""
    if depth > limits.NESTING:
        raise Invalid(f"the value is nested more than {limits.NESTING} deep", "Flatten it.")
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise Invalid(f"the key {key!r} is not text", "The keys of a map are text.")
            check_json(item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_json(item, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise Invalid(f"{value} is not a finite number", "JSON cannot hold it; pass it as text.")
    elif not isinstance(value, str | int | float | None):
        raise Invalid(f"a {type(value).__name__} is not a JSON value", "Convert it to a string.")
    return value


def whole_numbers(value: Json) -> Json:
    """`value` with 2.0 turned into 2 at any depth, for formats that have only doubles."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)
    if isinstance(value, list):
        return [whole_numbers(item) for item in value]
    if isinstance(value, dict):
        return {key: whole_numbers(item) for key, item in value.items()}
    return value


def artifact(uri: str | None, metadata: dict[str, Json]) -> Json:
    """The value of a `path` output. It has no `uri` if the task wrote no data for it."""
    return {"type": "path", "uri": uri, "metadata": metadata}


def is_artifact(value: Json) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() - {"version", "source"} == {"type", "uri", "metadata"}
        and value["type"] == "path"
    )


def _mismatch(value: Json, kind: ValueType) -> Invalid:
    wanted, fix = _DESCRIPTION_AND_FIX[kind]
    return Invalid(f"{quote(value)} is not {wanted}", fix)


def map_artifacts(value: Json, change: Callable[[Json], Json]) -> Json:
    if is_artifact(value):
        return change(value)
    if isinstance(value, dict):
        return {key: map_artifacts(item, change) for key, item in value.items()}
    return [map_artifacts(item, change) for item in value] if isinstance(value, list) else value


def artifacts_in(value: Json) -> list[Json]:
    found: list[Json] = []
    map_artifacts(value, found.append)
    return found


def valid_unicode(text: str) -> str:
    """The text with `?` for each lone surrogate, which JSON cannot hold.

    Python uses those for the bytes of a file name or an argument that are not UTF-8.
    """
    return text.encode(errors="replace").decode()

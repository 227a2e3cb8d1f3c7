"""The values of parameters and outputs: their types, and conversion to text and back.

Every value is JSON, because values are written to the journal. An artifact is a value too: a small
map with the URI of its data, as `artifact` builds it. A function that cannot convert a value raises
`Invalid`.
"""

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

_BRIEF_CHARS = 2000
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
    """Return a value as it appears in a command's argument: text unchanged, the rest as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def from_text(text: str, kind: ValueType) -> Json:
    """Parse text that a person typed or a task wrote, as a value of the type `kind`."""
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
    """Return `value` as the type `kind`, or raise Invalid.

    An int becomes a float, and a whole float becomes an int. No other value is converted.
    """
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
    """Return `value` if it survives being written as JSON and read back, or raise Invalid."""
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
    """Turn 2.0 into 2 at any depth. This is for formats in which every number is a float."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)
    if isinstance(value, list):
        return [whole_numbers(item) for item in value]
    if isinstance(value, dict):
        return {key: whole_numbers(item) for key, item in value.items()}
    return value


def artifact(uri: str | None, metadata: dict[str, Json]) -> Json:
    """Build the value of a `path` output. `uri` is None if the task wrote no data for it."""
    return {"type": "path", "uri": uri, "metadata": metadata}


def is_artifact(value: Json) -> bool:
    """Whether `value` has the shape that `artifact` builds, with at most two optional keys more."""
    return (
        isinstance(value, dict)
        and value.keys() - {"version", "source"} == {"type", "uri", "metadata"}
        and value["type"] == "path"
    )


def _mismatch(value: Json, kind: ValueType) -> Invalid:
    wanted, fix = _DESCRIPTION_AND_FIX[kind]
    return Invalid(f"{quote(value)} is not {wanted}", fix)


def map_artifacts(value: Json, change: Callable[[Json], Json]) -> Json:
    """Return a copy of `value` in which each artifact, at any depth, has gone through `change`."""
    if is_artifact(value):
        return change(value)
    if isinstance(value, dict):
        return {key: map_artifacts(item, change) for key, item in value.items()}
    return [map_artifacts(item, change) for item in value] if isinstance(value, list) else value


def artifacts_in(value: Json) -> list[Json]:
    found: list[Json] = []
    map_artifacts(value, found.append)
    return found


def shown(value: Json) -> str:
    """A value as text for people, with a short stand-in such as `<path>` for each artifact."""

    def stand_in(found: Json) -> str:
        metadata = found["metadata"] if isinstance(found["metadata"], dict) else {}
        if "python" in metadata and "text" in metadata:
            return f"{metadata['text']} <{metadata['python']}>"
        return f"<{metadata.get('python', 'path')}>"

    return to_text(map_artifacts(value, stand_in))


def brief(value: Json) -> Json:
    """The value if it is short, and otherwise the start of its text."""
    if is_artifact(value) and "python" in value["metadata"]:  # A pickle's outline may be long.
        described = {n: v for n, v in value["metadata"].items() if n in ("python", "text")}
        return value | {"metadata": described}
    text = "" if is_artifact(value) else to_text(value)
    return value if len(text) <= _BRIEF_CHARS else f"{shown(value)[:_BRIEF_CHARS]}…"


def valid_unicode(text: str) -> str:
    """Replace each lone surrogate with `?`, because JSON in UTF-8 cannot hold one.

    Python uses lone surrogates for those bytes of a file name or an argument that are not valid
    UTF-8.
    """
    return text.encode(errors="replace").decode()

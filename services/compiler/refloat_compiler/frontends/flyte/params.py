"""Reads the values of a workflow's parameters, which as text are written as for `pyflyte run`."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Final, cast

from refloat.common.durations import parse_duration
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import ValueType, artifact, conform, from_text, is_artifact
from refloat.plan.model import Origin, OutputType
from refloat.steps.flyte import TAGS
from refloat_compiler.frontends.common.params import Param
from refloat_compiler.frontends.flyte.source import Type

_PLAIN: Final = ("int", "float", "str", "bool")
_FILES: Final = ("file", "folder", "pickle", "dataset")
_SHOWN_AS: Final[dict[str, OutputType]] = {
    "int": "int", "float": "float", "str": "str", "bool": "bool", "datetime": "str", "enum": "str",
    "list": "list", "map": "map", "struct": "map", **dict.fromkeys(_FILES, "path"),
}  # fmt: skip


def shown_type(declared: Type) -> OutputType:
    """The nearest of Refloat's own types."""
    return _SHOWN_AS.get(declared.options[0].kind, "json") if len(declared.options) == 1 else "json"


def to_param(declared: Type, origin: Origin) -> Param:
    kind = shown_type(declared)
    return Param(kind, origin, read=None if kind == "path" else partial(_read_given, declared))


def _read_given(declared: Type, given: Json) -> Json:
    return _read(declared, given, is_text=isinstance(given, str))


def _read(declared: Type, value: Json, *, is_text: bool = False) -> Json:
    """With `is_text`, a person has typed the value, so `5` may be a number."""
    kind = declared.kind
    if kind == "union":
        return _read_union(declared, value, is_text)
    if kind in _PLAIN:
        return (from_text if is_text else conform)(value, cast(ValueType, kind))
    if kind == "enum":
        if value not in declared.values:
            fix = suggest(str(value), declared.values, "allowed values")
            raise Invalid(f"{quote(value)} is not allowed", fix)
        return value
    if kind == "datetime":
        return _read_time(value)
    if kind == "duration":
        return _read_duration(value) if isinstance(value, str) else conform(value, "float")
    if kind in _FILES:
        return _read_file(value, kind)
    container: ValueType = "list" if kind == "list" else "map"
    value = (from_text if is_text else conform)(value, container)
    if declared.of and kind == "list":
        return [_read(declared.of, each) for each in value]
    if kind == "struct" and declared.fields is None and value.keys() == {"$items"}:
        return value  # A dict whose keys are not all text.
    for key in sorted(TAGS & value.keys()):
        raise Invalid(f"has the key {key}, which Refloat reserves", "Rename it.")
    if declared.of:
        return {key: _read(declared.of, each) for key, each in value.items()}
    for key in value.keys() - (value if declared.fields is None else declared.fields):
        fix = suggest(key, declared.fields or (), "fields")
        raise Invalid(f"has {quote(key)}, which is no field of {declared.name}", fix)
    for key in (key for key in declared.required if key not in value):
        raise Invalid(f"lacks the field {quote(key)} of {declared.name}", "Add it.")
    members = declared.members.items()
    return value | {
        key: _as_fields(_read(each, value[key]), each) for key, each in members if key in value
    }


def _read_file(value: Json, kind: str) -> Json:
    """As an artifact, it reaches the task's pod, and its content counts for the cache."""
    if isinstance(value, dict) and not is_artifact(value):  # A dataclass has it in this form.
        for key in value.keys() & {"path", "uri"}:
            return value | {key: _read_file(value[key], kind)}
    if not (is_artifact(value) or re.match(r"/|\w+://", str(value))):
        raise Invalid(f"{quote(value)} is not a {kind}", "Give a URI, or an absolute path.")
    return value if is_artifact(value) else artifact(value, {})


def _as_fields(value: Json, declared: Type) -> Json:
    """Inside a dataclass, flytekit reads a file only from a map, and knows none of our tags."""
    if isinstance(value, dict) and "$type" in value:
        return _as_fields(value["value"], Type.model_validate(value["$type"]))
    kind = declared.options[0]
    if is_artifact(value):
        return (
            {"uri": value, "file_format": "parquet"} if kind.kind == "dataset" else {"path": value}
        )
    if kind.of and isinstance(value, list):
        return [_as_fields(each, kind.of) for each in value]
    if kind.of and isinstance(value, dict):
        return {key: _as_fields(each, kind.of) for key, each in value.items()}
    return value


def _read_union(declared: Type, value: Json, is_text: bool) -> Json:
    """Any text is a `str`, so that variant is tried last."""
    options = sorted(declared.options, key=lambda each: each.kind == "str")
    is_none = value is None or (is_text and value in ("None", "null"))
    if is_none and len(options) < len(declared.variants):
        return None
    if len(options) == 1:
        return _read(options[0], value, is_text=is_text)
    for option in options:
        with suppress(Invalid):
            read = _read(option, value, is_text=is_text)
            described = _without_members(option.model_dump(exclude_unset=True))
            return read if option.kind in _PLAIN else {"$type": described, "value": read}
    kinds = ", ".join(each.name or each.kind for each in options)
    raise Invalid(f"{quote(value)} is none of {kinds}", "Give one of those.")


def _without_members(described: Json) -> Json:
    """A task tells its variant by comparing with its own description, which has none."""
    if isinstance(described, dict):
        return {key: _without_members(each) for key, each in described.items() if key != "members"}
    return [*map(_without_members, described)] if isinstance(described, list) else described


def _read_duration(text: str) -> float:
    """`1:24` is a minute and 24 seconds."""
    if re.fullmatch(r"[0-9]{0,6}(:[0-9]{2}){1,2}", text):
        return float(sum(int(each or 0) * 60**n for n, each in enumerate(text.split(":")[::-1])))
    return parse_duration(text)


def _read_time(value: Json) -> str:
    try:
        time = datetime.fromisoformat(value)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat()
    except (TypeError, ValueError, OverflowError):
        fix = "Write one such as 2026-03-01 or 2026-03-01T02:00:00+01:00."
        raise Invalid(f"{quote(value)} is not a time", fix) from None

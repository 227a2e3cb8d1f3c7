"""Reads the values of a workflow's parameters, which as text are written as for `pyflyte run`."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Final, cast

from refloat.common.durations import parse_duration
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import ValueType, conform, from_text, is_artifact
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
        if not (is_artifact(value) or re.match(r"/|\w+://", str(value))):
            raise Invalid(f"{quote(value)} is not a {kind}", "Give a URI, or an absolute path.")
        return value
    container: ValueType = "list" if kind == "list" else "map"
    value = (from_text if is_text else conform)(value, container)
    if declared.of and kind == "list":
        return [_read(declared.of, each) for each in value]
    for key in sorted(TAGS & value.keys()):
        raise Invalid(f"has the key {key}, which Refloat reserves", "Rename it.")
    if declared.of:
        return {key: _read(declared.of, each) for key, each in value.items()}
    for key in value.keys() - (value if declared.fields is None else declared.fields):
        fix = suggest(key, declared.fields or (), "fields")
        raise Invalid(f"has {quote(key)}, which is no field of {declared.name}", fix)
    for key in (key for key in declared.required if key not in value):
        raise Invalid(f"lacks the field {quote(key)} of {declared.name}", "Add it.")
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
            described = option.model_dump(exclude_unset=True)
            return read if option.kind in _PLAIN else {"$type": described, "value": read}
    kinds = ", ".join(each.name or each.kind for each in options)
    raise Invalid(f"{quote(value)} is none of {kinds}", "Give one of those.")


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

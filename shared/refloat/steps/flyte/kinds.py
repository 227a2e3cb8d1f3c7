"""Describes Flyte's types in a few words of JSON, and picks the variant of a union for a value."""

from __future__ import annotations

from typing import Any

from flytekit.models.types import SimpleType

from refloat.steps.errors import Fatal
from refloat.steps.flyte.described import FILES, kinds_in, variants

_SIMPLE = {
    SimpleType.NONE: "none", SimpleType.INTEGER: "int", SimpleType.FLOAT: "float",
    SimpleType.STRING: "str", SimpleType.BOOLEAN: "bool", SimpleType.DATETIME: "datetime",
    SimpleType.DURATION: "duration", SimpleType.BINARY: "binary", SimpleType.ERROR: "error",
    SimpleType.STRUCT: "struct",
}  # fmt: skip
PLAIN = ("none", "int", "float", "str", "bool")
"""A value of one of these kinds shows its kind in JSON. No other does."""
_BY_JSON: dict[type, tuple[str, ...]] = {
    type(None): ("none",),
    bool: ("bool",),
    int: ("int", "float", "duration"),
    float: ("float", "duration"),
    str: ("str", "enum", "datetime", "file", "folder", "dataset"),
    list: ("list",),
    dict: ("map", "struct", "error", "file", "folder", "pickle", "dataset", "float", "binary"),
}


def describe(literal_type: Any) -> dict[str, Any]:
    found = literal_type
    if found.union_type:
        return {"kind": "union", "variants": [describe(each) for each in found.union_type.variants]}
    if found.collection_type:
        return {"kind": "list", "of": describe(found.collection_type)}
    if found.map_value_type:
        return {"kind": "map", "of": describe(found.map_value_type)}
    if found.enum_type:
        return {"kind": "enum", "values": list(found.enum_type.values)}
    if found.structured_dataset_type or found.schema:
        return {"kind": "dataset"}
    if found.blob:
        is_pickle = found.blob.format == "PythonPickle"
        return {
            "kind": "folder" if found.blob.dimensionality else "pickle" if is_pickle else "file"
        }
    described: dict[str, Any] = {"kind": _SIMPLE[found.simple]}
    schema = found.metadata if isinstance(found.metadata, dict) else {}
    if "properties" in schema:
        described["name"] = schema.get("title", "")
        described["required"] = sorted(schema.get("required", ()))
        if schema.get("additionalProperties") is not True:
            described["fields"] = sorted(schema["properties"])
    return described


def members(literal_type: Any) -> dict[str, Any]:
    """The types of a dataclass's fields."""
    return getattr(getattr(literal_type, "structure", None), "dataclass_type", None) or {}


def describe_given(literal_type: Any) -> dict[str, Any]:
    """Like `describe`, but with those `members` of a dataclass that may name files."""
    described = describe(literal_type)
    if literal_type.union_type:
        return described | {"variants": [*map(describe_given, literal_type.union_type.variants)]}
    if inner := literal_type.collection_type or literal_type.map_value_type:
        return described | {"of": describe_given(inner)}
    inside = {name: describe_given(each) for name, each in members(literal_type).items()}
    inside = {name: each for name, each in inside.items() if kinds_in(each) & FILES}
    return described | ({"members": inside} if inside else {})


def is_ambiguous(described: dict[str, Any]) -> bool:
    """Whether it has a union anywhere that is more than an `Optional`."""
    own = variants(described)
    return len(own) > 1 or any(is_ambiguous(each["of"]) for each in own if "of" in each)


def choose(union: Any, value: Any, hint: dict[str, Any] | None) -> Any:
    """The variant of a union for a value. `hint` is the type that the value was made as."""
    options = [(describe(each), each) for each in union.variants]
    real = [each for described, each in options if described["kind"] != "none"]
    if value is not None and len(real) == 1:
        return real[0]
    hints = variants(hint) if hint and value is not None else []
    exact = [each for described, each in options if described in hints]
    kinds = [*(each["kind"] for each in hints), *_BY_JSON[type(value)]]
    similar = [each for kind in kinds for described, each in options if described["kind"] == kind]
    if not (exact or similar):
        raise Fatal(f"{value!r:.100} is none of {', '.join(each['kind'] for each, _ in options)}")
    return (exact or similar)[0]

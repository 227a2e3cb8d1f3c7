"""Turns Flyte's literals into JSON, and back by the type that the reader declares.

Numbers, text, lists, maps and dataclasses are plain JSON. A datetime is ISO 8601 in UTC, a duration
is seconds, and a local file is an artifact. What JSON cannot hold is a map with one of these keys:

    {"$float": "nan"}                   {"$bytes": BASE64}
    {"$items": [[KEY, VALUE], …]}       a dict whose keys are not all plain text
    {"$type": TYPE, "value": VALUE}     a value in a union, if it does not show its variant
    {"$struct": VALUE}                  a protobuf Struct
    {"$stored": ARTIFACT}               a value that is too large for the journal
"""

from __future__ import annotations

import base64
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

import msgpack
from flytekit.models import literals as model
from flytekit.models.types import Error, StructuredDatasetType
from google.protobuf import json_format
from google.protobuf.struct_pb2 import Struct

from refloat.steps.errors import Fatal
from refloat.steps.flyte import TAGS, kinds
from refloat.steps.flyte.described import variants
from refloat.steps.plain import is_artifact

_UTC = timezone.utc
_PRIMITIVES: dict[str, tuple[str, tuple[type, ...], Callable[[Any], Any]]] = {
    "int": ("integer", (int,), int),
    "float": ("float_value", (int, float), float),
    "bool": ("boolean", (bool,), bool),
    "str": ("string_value", (str,), str),
    "enum": ("string_value", (str,), str),
    "datetime": ("datetime", (str,), lambda t: datetime.fromisoformat(t.replace("Z", "+00:00"))),
    "duration": ("duration", (int, float), lambda seconds: timedelta(seconds=seconds)),
}
"""For each kind, its field of a `Primitive`, the types that it has in JSON, and how to read it."""


@dataclass
class Codec:
    raw: str
    """The folder into which flytekit writes the files of values."""
    keep: Callable[[str], Any]
    """Gives the artifact for a local file or folder."""
    _inputs: set[str] = field(default_factory=set)

    def to_json(self, literal: Any, declared: dict[str, Any] | None = None) -> Any:
        options = variants(declared) if declared else []
        inner = options[0].get("of") if len(options) == 1 else None
        if literal.collection is not None:
            return [self.to_json(each, inner) for each in literal.collection.literals]
        if literal.map is not None:
            return as_map({k: self.to_json(v, inner) for k, v in literal.map.literals.items()})
        if (union := literal.scalar.union) is None:
            return self._scalar(literal.scalar)
        variant = kinds.describe(union.stored_type)
        value = self.to_json(union.value, variant)
        is_clear = len(options) == 1 or variant["kind"] in kinds.PLAIN
        return value if is_clear else {"$type": variant, "value": value}

    def _scalar(self, scalar: Any) -> Any:
        if scalar.primitive is not None:
            return self._from_python(scalar.primitive.value, may_be_path=False)
        if scalar.blob is not None:
            return self._location(scalar.blob.uri)
        if scalar.schema is not None:
            return {"uri": self._location(scalar.schema.uri), "file_format": "parquet"}
        if (dataset := scalar.structured_dataset) is not None:
            layout = dataset.metadata.structured_dataset_type
            described = json_format.MessageToDict(layout.to_flyte_idl())
            described.pop("format", None)
            return {"uri": self._location(dataset.uri), "file_format": layout.format, **described}
        if scalar.generic is not None:
            return {"$struct": self._from_python(json_format.MessageToDict(scalar.generic))}
        if scalar.error is not None:
            return {"failed_node_id": scalar.error.failed_node_id, "message": scalar.error.message}
        if (binary := scalar.binary) is None:
            return None
        if binary.tag == "msgpack":
            return self._from_python(msgpack.loads(binary.value, strict_map_key=False))
        return {"tag": binary.tag, "data": self._from_python(bytes(binary.value))}

    def _location(self, uri: str) -> Any:
        path = str(uri).removeprefix("file://")
        return self.keep(path) if os.path.exists(path) else str(uri)

    def _from_python(self, value: Any, *, may_be_path: bool = True) -> Any:
        """A dataclass does not mark its files, so they are told by where they are."""
        if isinstance(value, str):
            is_path = value.startswith(os.path.join(self.raw, "")) or value in self._inputs
            return self._location(value) if is_path and may_be_path else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, datetime):  # Flyte's pods are in UTC, so that is a naive time's zone.
            return value.replace(tzinfo=value.tzinfo or _UTC).astimezone(_UTC).isoformat()
        if isinstance(value, timedelta):
            return value.total_seconds()
        if isinstance(value, list):
            return [self._from_python(each) for each in value]
        if isinstance(value, dict):
            return as_map({key: self._from_python(each) for key, each in value.items()})
        return value

    def to_literal(self, value: Any, wanted: Any, hint: dict[str, Any] | None = None) -> Any:
        """`wanted` is a `LiteralType`. Each artifact in `value` has a local path as its URI."""
        if _has(value, "$stored"):
            with open(value["$stored"]["uri"], encoding="utf-8") as stream:
                return self.to_literal(json.load(stream), wanted, hint)
        if _has(value, "$type"):
            return self.to_literal(value["value"], wanted, value["$type"])
        if wanted.union_type:
            variant = kinds.choose(wanted.union_type, value, hint)
            return _literal(union=model.Union(self.to_literal(value, variant, hint), variant))
        if value is None:
            return _literal(none_type=model.Void())
        inner = next((each.get("of") for each in variants(hint)), None) if hint else None
        if wanted.collection_type and isinstance(value, list):
            items = [self.to_literal(each, wanted.collection_type, inner) for each in value]
            return model.Literal(collection=model.LiteralCollection(items))
        if wanted.map_value_type and isinstance(value, dict):
            pairs = value.get("$items", value.items())
            entries = {key: self.to_literal(v, wanted.map_value_type, inner) for key, v in pairs}
            return model.Literal(map=model.LiteralMap(entries))
        return self._to_scalar(self._to_python(value), wanted)

    def _to_scalar(self, value: Any, wanted: Any) -> Any:
        kind = kinds.describe(wanted)["kind"]
        if kind in _PRIMITIVES and type(value) in _PRIMITIVES[kind][1]:
            name, _, read = _PRIMITIVES[kind]
            return _literal(primitive=model.Primitive(**{name: read(value)}))
        if wanted.blob:  # As a dataclass's attribute, a file is a map.
            uri = value.get("path") if isinstance(value, dict) else value
            if not isinstance(uri, str):
                raise Fatal(f"{value!r:.100} is not a {kind}")
            return _literal(blob=model.Blob(model.BlobMetadata(wanted.blob), uri))
        if kind == "dataset":
            return _dataset(value if isinstance(value, dict) else {"uri": value}, wanted)
        if kind == "error":
            return _literal(error=Error(value["failed_node_id"], value["message"]))
        if kind == "binary":
            return _literal(binary=model.Binary(value["data"], value["tag"]))
        if isinstance(value, Struct):
            return _literal(generic=value)
        # flytekit reads any type from this, and says what is wrong if the value does not fit.
        return _literal(binary=model.Binary(msgpack.dumps(value), "msgpack"))

    def _to_python(self, value: Any) -> Any:
        if is_artifact(value):
            self._inputs.add(value["uri"])
            return value["uri"]
        if isinstance(value, list):
            return [self._to_python(each) for each in value]
        if not isinstance(value, dict):
            return value
        if "$float" in value:
            return float(value["$float"])
        if "$bytes" in value:
            return base64.b64decode(value["$bytes"])
        if "$struct" in value:
            return json_format.ParseDict(self._to_python(value["$struct"]), Struct())
        return {key: self._to_python(each) for key, each in value.get("$items", value.items())}


def as_map(entries: dict[Any, Any]) -> dict[str, Any]:
    is_plain = all(isinstance(key, str) and key not in TAGS for key in entries)
    if is_plain and not is_artifact(entries):
        return entries
    return {"$items": [[key, value] for key, value in entries.items()]}


def _has(value: Any, tag: str) -> bool:
    return isinstance(value, dict) and tag in value


def _literal(**scalar: Any) -> Any:
    return model.Literal(scalar=model.Scalar(**scalar))


def _dataset(value: dict[str, Any], wanted: Any) -> Any:
    if wanted.schema:
        return _literal(
            schema=model.Schema(value.get("uri") or value["remote_path"], wanted.schema)
        )
    layout = StructuredDatasetType().to_flyte_idl()
    json_format.ParseDict(value, layout, ignore_unknown_fields=True)
    layout.format = value.get("file_format") or wanted.structured_dataset_type.format
    metadata = model.StructuredDatasetMetadata(StructuredDatasetType.from_flyte_idl(layout))
    return _literal(structured_dataset=model.StructuredDataset(value["uri"], metadata))

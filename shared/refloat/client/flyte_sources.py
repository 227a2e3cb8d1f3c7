"""The client's part in running flytekit's code. It imports no flytekit.

A workflow is always described from its file, in another process. See refloat/steps/flyte.
"""

import dataclasses
import enum
import os
import re
import sys
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Final

from pydantic_core import PydanticSerializationError, to_jsonable_python

from refloat.common.durations import parse_duration
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems
from refloat.steps.errors import is_users

_RELATIVE_TIME: Final = re.compile(r"(.+?)(?:\s+([-+])\s+(.+))?")


def is_entity(value: object) -> bool:
    return any(each.__module__.startswith("flytekit.core") for each in type(value).__mro__)


def file_of(entity: object) -> str:
    """Where a workflow, a task or a launch plan is defined, as `file.py:name`. Raises Refused."""
    own = getattr(entity, "instantiated_in", None) or getattr(entity, "__module__", "")
    modules = sorted(
        sys.modules.copy().items(), key=lambda each: (each[0] != own, each[0] == "__main__")
    )
    for variables in (getattr(module, "__dict__", {}) for _, module in modules):
        file = variables.get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_users(file):
            for name in (name for name, value in variables.items() if value is entity):
                return f"{file}:{name}"
    fix = "Define it at the top level of a .py file, and import it from there."
    raise Refused("invalid", f"{getattr(entity, 'name', entity)} is in no file of yours. {fix}")


def refuse_version_2(path: Path, text: bytes) -> None:
    if re.search(rb"(?m)^\s*(import flyte\b|from flyte(\.\w+)* import)", text):
        fix = "Refloat runs flytekit 1. Write it with that, or with @refloat.task."
        raise Refused("invalid", f"{path} uses Flyte 2, whose tasks need a Flyte server. {fix}")


def read_params(params: Mapping[str, object], types: Mapping[str, Json]) -> dict[str, Json]:
    """Turn into JSON what only this machine can: Python objects, `now`, and names of JSON files."""
    values = dict(params)
    for name in params.keys() & types.keys():
        kinds = {each["kind"] for each in types[name].get("variants", [types[name]])} - {"none"}
        try:
            values[name] = _read(params[name], kinds)
        except (Invalid, yaml_tree.Unreadable, OSError, PydanticSerializationError) as error:
            raise Refused("invalid", f"params.{name}: {error}") from None
    return values


def _read(value: object, kinds: set[str]) -> Json:
    if not isinstance(value, str):
        return value if isinstance(value, os.PathLike) else _from_python(value)
    if kinds == {"datetime"} and (found := _RELATIVE_TIME.fullmatch(value)):
        now = datetime.now(UTC)
        named = {"now": now, "today": datetime.combine(now.date(), time(), UTC)}
        if found[1] in named:
            offset = timedelta(seconds=parse_duration(found[3] or "0s"))
            return (named[found[1]] + (-offset if found[2] == "-" else offset)).isoformat()
    if kinds <= {"list", "map", "struct"} and value.endswith((".json", ".yaml", ".yml")):
        trees, faults = yaml_tree.parse(yaml_tree.decode(Path(value).read_bytes()))
        if faults or len(trees) != 1:
            raise Invalid(f"{value}: {faults[0].message if faults else 'it is not one document'}")
        return Place(trees[0], "", 1, Problems()).value()
    return value


def _from_python(value: object) -> Json:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [_from_python(each) for each in value]
    if isinstance(value, dict):
        return {key: _from_python(each) for key, each in value.items()}
    if dataclasses.is_dataclass(value):
        return {f.name: _from_python(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return to_jsonable_python(value)

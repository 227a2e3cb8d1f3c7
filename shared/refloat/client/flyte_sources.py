"""The client's part in running flytekit's code. It imports no flytekit.

A workflow is always described from its file, in another process. See refloat/steps/flyte.
"""

import dataclasses
import enum
import json
import math
import os
import re
import sys
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Final

import yaml
from pydantic_core import PydanticSerializationError, to_jsonable_python

from refloat.common.durations import parse_duration
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.values import from_text
from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems
from refloat.steps.errors import is_users
from refloat.steps.flyte.described import FILES, kinds_in, variants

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


def _types_in(source: str) -> dict[str, Json]:
    """The type of each parameter, if it is the source of a Flyte workflow."""
    declared = json.loads(source)["params"] if source.startswith('{"flytekit": ') else {}
    return {name: each["type"] for name, each in declared.items()}


def refuse_moving_times(params: Mapping[str, object], source: str) -> None:
    """In a stored pipeline, `today` would be the day of the deploy for ever."""
    for name, each in _types_in(source).items():
        if "datetime" in kinds_in(each) and re.match(r"(now|today)\b", str(params.get(name))):
            fix = "Give a date, or the schedule's time with `kickoff_time_input_arg`."
            raise Refused("invalid", f"params.{name}: {params[name]} would never change. {fix}")


def read_params(params: Mapping[str, object], source: str) -> dict[str, Json]:
    """Turn into JSON what only this machine can: Python objects, `now`, and names of JSON files."""
    values, types = dict(params), _types_in(source) if params else {}
    for name in params.keys() & types.keys():
        kinds = {each["kind"] for each in variants(types[name])}
        try:
            values[name] = _with_absolute_paths(_read(params[name], kinds), types[name])
        except PydanticSerializationError as error:
            fix = "Save it, and give its path."
            raise Refused("invalid", f"params.{name}: {error}. {fix}") from None
        except (
            Invalid,
            yaml_tree.Unreadable,
            yaml.YAMLError,
            json.JSONDecodeError,
            OSError,
        ) as error:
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
    if kinds <= {"list", "map", "struct"} and value.lower().endswith((".json", ".yaml", ".yml")):
        trees, faults = yaml_tree.parse(text := yaml_tree.decode(Path(value).read_bytes()))
        if faults or len(trees) != 1:
            raise Invalid(f"{value}: {faults[0].message if faults else 'it is not one document'}")
        Place(trees[0], "", 1, Problems()).value()  # It refuses aliases that never end.
        # They are read as `pyflyte run` reads them: `no` in YAML is false, and NaN is a number.
        return _from_python(
            (json.loads if value.lower().endswith(".json") else yaml.safe_load)(text)
        )
    return value


def _with_absolute_paths(value: Json, declared: Json, *, is_inside: bool = False) -> Json:
    """The same value, in which each file inside a list or a dataclass has an absolute path."""
    options = variants(declared)
    if len(options) != 1 or not kinds_in(declared := options[0]) & FILES:
        return value
    if declared["kind"] in FILES:
        if isinstance(value, dict) and is_inside:
            inside = {key: value[key] for key in value.keys() & {"path", "uri"}}
            return value | {
                k: _with_absolute_paths(v, declared, is_inside=True) for k, v in inside.items()
            }
        is_local = is_inside and isinstance(value, str) and Path(value).exists()
        return str(Path(value).absolute()) if is_local else value
    if isinstance(value, str) and not is_inside:
        value = from_text(value, "json")

    def inner(each: Json, key: Json) -> Json:
        wanted = declared.get("of") or declared.get("members", {}).get(key)
        return _with_absolute_paths(each, wanted, is_inside=True) if wanted else each

    if isinstance(value, list):
        return [inner(each, None) for each in value]
    return (
        {key: inner(each, key) for key, each in value.items()} if isinstance(value, dict) else value
    )


def _from_python(value: object) -> Json:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [_from_python(each) for each in value]
    if isinstance(value, dict):
        entries = {key: _from_python(each) for key, each in value.items()}
        if all(isinstance(key, str) for key in entries):
            return entries
        return {"$items": [[_from_python(key), each] for key, each in entries.items()]}
    if dataclasses.is_dataclass(value):
        return {f.name: _from_python(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return to_jsonable_python(value)

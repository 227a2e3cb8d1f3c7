"""Finds the artifacts in a value, at any depth."""

from collections.abc import Callable

from refloat.common.model import Json
from refloat.common.values import is_artifact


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

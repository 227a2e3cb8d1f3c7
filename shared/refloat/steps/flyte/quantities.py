"""Lists every size that a task asks for, so that the compiler can refuse one such as `4GB`.

flytekit takes any text as a size, and a plug-in's own configuration hides more of them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from refloat.steps.flyte.places import Place, calls_in, find_text

Quantity = tuple[str, str, str, Place]
"""Its path for people, the resource, the amount as it is written, and where that is."""

RESOURCES = {
    "cpu": "cpu", "mem": "memory", "memory": "memory", "gpu": "nvidia.com/gpu",
    "ephemeral_storage": "ephemeral-storage",
}  # fmt: skip


def by_resource(amounts: Any) -> Any:
    """`requests` or `limits` as a pod has them. Flyte's own are a list, with other names."""
    if not isinstance(amounts, list):
        return dict(sorted(amounts.items())) if isinstance(amounts, dict) else amounts
    return {RESOURCES[each["name"].lower()]: each["value"] for each in amounts}


def in_settings(value: Any, path: str, near: Place) -> Iterator[Quantity]:
    """Those in any `requests` or `limits`."""
    if isinstance(value, list):
        for number, each in enumerate(value):
            yield from in_settings(each, f"{path}[{number}]", near)
    for key, inner in value.items() if isinstance(value, dict) else ():
        if key == "sizeLimit":
            yield f"{path}.{key}", "storage", str(inner), find_text(str(inner), near)
        elif key not in ("requests", "limits"):
            yield from in_settings(inner, f"{path}.{key}", near)
        elif isinstance(inner, dict):
            for resource, amount in inner.items():
                text = str(amount)
                yield f"{path}.{key}.{resource}", resource, text, find_text(text, near)


def in_body(function: Any, name: str) -> Iterator[Quantity]:
    """Those that a dynamic workflow writes out, which flytekit would see only when that runs."""
    for call, file in calls_in(function, "Resources"):
        for keyword in (each for each in call.keywords if each.arg in RESOURCES):
            resource = RESOURCES[keyword.arg or ""]
            for each in getattr(keyword.value, "elts", [keyword.value]):
                if isinstance(each, ast.Constant) and each.value is not None:
                    yield f"{name}.{resource}", resource, str(each.value), (file, each.lineno)

"""Tells the values that need no pickle: those that JSON gives back exactly, and paths."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_DEPTH = 20
_KEY_CHARS = 200


class NotPlain(Exception):
    """JSON would not give this value back exactly."""


def artifact(uri: str | None, metadata: dict[str, Any]) -> dict[str, Any]:
    return {"type": "path", "uri": uri, "metadata": metadata}


def is_artifact(value: Any) -> bool:
    return type(value) is dict and value.get("type") == "path" and {"uri", "metadata"} <= set(value)


def is_path(value: object) -> bool:
    pathlib = sys.modules.get("pathlib")  # If nothing has imported it, nothing is a Path.
    return pathlib is not None and issubclass(type(value), pathlib.Path)


def plain(value: Any, other: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
    """A copy of a value that is plain JSON. Raises NotPlain, unless `other` converts the part."""
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int and -(2**63) <= value < 2**63:
        return value
    if kind is float and value - value == 0:  # That is false for NaN and the infinities.
        return value
    if kind is str and _is_text(value):
        return value
    if kind is list and depth < _DEPTH:
        return [plain(item, other, depth + 1) for item in value]
    if kind is dict and depth < _DEPTH and not is_artifact(value) and all(map(_is_key, value)):
        return {key: plain(item, other, depth + 1) for key, item in value.items()}
    if other is None:
        raise NotPlain
    return other(value)


def is_plain(value: Any) -> bool:
    try:
        plain(value)
    except NotPlain:
        return False
    return True


def _is_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_key(key: object) -> bool:
    return type(key) is str and len(key) <= _KEY_CHARS and _is_text(key)


def keep(path: Any, folder: str) -> str:
    """Put a file or a folder into `folder` under its own name, and return its new path."""
    import shutil

    source = os.path.abspath(path)
    if not os.path.exists(source):
        raise FileNotFoundError(2, "the step returned a path at which there is nothing", str(path))
    if os.path.abspath(folder).startswith(os.path.join(source, "")):
        raise ValueError(f"the step returned {path}, which holds its outputs. Use a folder in it.")

    def link_or_copy(file: str, to: str) -> None:
        try:
            os.link(os.path.realpath(file), to)
        except OSError:
            shutil.copy(file, to)

    os.makedirs(folder)
    target = os.path.join(folder, os.path.basename(source))
    if os.path.isdir(source):
        shutil.copytree(source, target, copy_function=link_or_copy)
    else:
        link_or_copy(source, target)
    return target

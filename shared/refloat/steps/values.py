"""Turns a Python value into JSON and files, and back.

A small value that JSON gives back exactly stays as it is. A `Path` becomes an artifact, also inside
plain lists and dicts. Anything else is pickled into one artifact, whose metadata has:

- `python`: the name of the value's type. It is what marks a pickle.
- `outline`: its length, and those of its parts that are small and plain. With these the scheduler
  can loop over the value and select from it. See expressions/python_values.py. A number that
  is not plain, such as one of NumPy or NaN, has its text in `number`, and can so be a metric.
- `select`: what the reader must still select from the value, once it has unpickled it.
- `code`: a digest of the code behind the user's own classes and functions in it. A pickle only
  names those, so without this an edit to a method would leave the steps that call it stale.
- `text`: for a number, how to show it.

A constant of a pipeline has the pickle itself in `data`, if it is small. It has `names`, from which
the compiler makes `code`, and `words`, which are those of its strings that may name files.
"""

from __future__ import annotations

import json
import os

from refloat.steps.plain import NotPlain, artifact, is_artifact, is_path, keep, plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VALUE_BYTES = 1024 * 1024
"""A value that takes more than this as JSON is pickled, to keep it out of the journal."""


def encode(value: Any, folder: str, code: str, limit: int = VALUE_BYTES) -> Any:
    """A step's result as JSON. Its files go into `folder`, and its artifacts have their paths."""
    paths: list[tuple[dict[str, Any], Any]] = []

    def other(part: Any) -> Any:
        if not is_path(part):
            raise NotPlain
        paths.append((artifact(None, {}), part))
        return paths[-1][0]

    try:
        encoded = plain(value, other)
        if len(json.dumps(encoded)) > limit:
            raise NotPlain
    except NotPlain:
        from refloat.steps import pickles

        return pickles.write(value, folder, code)
    for number, (placeholder, path) in enumerate(paths):
        placeholder["uri"] = keep(path, os.path.join(folder, str(number)))
    return encoded


def decode(value: Any, modules: dict[str, str], locate: Callable[[Any], str]) -> Any:
    """The Python value that `value` stands for.

    `locate` gives an artifact's local path. `modules` has the name that a module has here, by the
    name that it has in a pickle.
    """
    if is_artifact(value):
        if "python" in value["metadata"]:
            from refloat.steps import pickles

            return pickles.read(value, modules, locate)
        from pathlib import Path

        return Path(locate(value))
    if type(value) is dict:
        return {key: decode(item, modules, locate) for key, item in value.items()}
    if type(value) is list:
        return [decode(item, modules, locate) for item in value]
    return value

"""Finds the parameter values that may be meant as files of this machine.

It is apart from `path_params.py` so that `refloat check` can use it without importing NATS.
"""

import os
from collections.abc import Mapping

from refloat.common.model import Json


def local_paths(params: Mapping[str, Json]) -> dict[str, str]:
    """The absolute path for each path object or relative path that names something on disk."""
    found = {}
    for name, value in params.items():
        is_relative = isinstance(value, str) and not value.startswith("/")
        if (is_relative or isinstance(value, os.PathLike)) and value and "\0" not in str(value):
            # Unlike pathlib, os.path raises no error for text that is too long to be a path.
            path = os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111
            if os.path.exists(path):  # noqa: PTH110
                found[name] = path
    return found

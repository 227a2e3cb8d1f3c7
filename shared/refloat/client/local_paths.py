"""Finds the parameter values that may be meant as files of this machine."""

import os
from collections.abc import Mapping

from refloat.common.model import Json


def local_paths(params: Mapping[str, Json]) -> dict[str, str]:
    """The absolute path for each value that might be meant as a file of this machine."""
    found = {}
    for name, value in params.items():
        if isinstance(value, os.PathLike) or (isinstance(value, str) and not value.startswith("/")):
            path = os.path.abspath(os.path.expanduser(value)) if "\0" not in str(value) else ""  # noqa: PTH100, PTH111
            if value and os.path.exists(path):  # noqa: PTH110  It does not raise for a long text.
                found[name] = path
    return found

"""Finds the parameter values that may be meant as files of this machine, and lists such files.

It is apart from `path_params.py` so that `refloat check` can use it without importing NATS.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.plan.identity import digest
from refloat.protocol.file_trees import Tree, list_tree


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


def listing_digest(path: Path) -> str:
    """A digest of the names, sizes and times of the files, to tell cheaply if any has changed."""
    return digest(
        [
            [member.name, member.size, member.is_file and member.modified]
            for member, _ in readable_tree(path)
        ]
    )


def readable_tree(path: Path) -> Tree:
    """List what is at `path`. Raises Refused, before anything is sent, if any of it is unfit."""
    try:
        tree = list_tree({path.name or "data": path})
        for member, _ in tree:
            member.name.encode()  # Raises for a name that is not UTF-8.
    except Invalid as error:
        raise Refused("invalid", f"cannot upload {path}: {error.message}. {error.fix}") from None
    except (OSError, UnicodeEncodeError) as error:
        raise Refused("invalid", f"cannot upload {path}: {error}") from None
    if unreadable := [each for _, each in tree if not os.access(each, os.R_OK)]:
        raise Refused("invalid", f"cannot upload {path}: {unreadable[0]} may not be read.")
    return tree

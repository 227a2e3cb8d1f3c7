"""Bundles: the files that travel with a pipeline, and are put in each attempt's working folder.

The compiler packs them as JSON into a blob, and the executor loads and unpacks that.
"""

import hashlib
import posixpath
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from pydantic import TypeAdapter

from refloat.protocol.events import EncodedFile

Files: TypeAlias = dict[str, str | EncodedFile]


def inner_path(name: str) -> str | None:
    """Return `name` normalised, or None unless it is a relative path that stays in its folder."""
    path = PurePosixPath(name)
    inside = not path.is_absolute() and ".." not in path.parts and "\0" not in name
    return str(path) if inside else None


def path_from_main(pipeline: str | None, name: str) -> str:
    """Turn a path that is relative to `pipeline` into one that is relative to the main pipeline.

    `pipeline` is itself a path from the main pipeline's folder, or None for the main pipeline.
    """
    return posixpath.normpath(posixpath.join(posixpath.dirname(pipeline or ""), name))


def stored_path(version: str) -> str:
    """The path under which a submission carries a stored version that one of its tasks calls."""
    return f"{version}/pipeline"


def pack(files: Files) -> tuple[str, bytes]:
    """Return a bundle's digest and bytes. Neither depends on the order of `files`."""
    data = TypeAdapter(Files).dump_json(dict(sorted(files.items())))
    return hashlib.sha256(data).hexdigest(), data


def load(data: bytes) -> Files:
    return TypeAdapter(Files).validate_json(data)


def unpack(files: Mapping[str, str | EncodedFile], folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content.base64)
        if not isinstance(content, str) and content.executable:
            path.chmod(0o755)

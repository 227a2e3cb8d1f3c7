"""The files that travel with a pipeline and are laid out in each attempt's working folder."""

import hashlib
import posixpath
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from pydantic import TypeAdapter

from refloat.protocol.events import EncodedFile

Files: TypeAlias = dict[str, str | EncodedFile]


def inner_path(name: str) -> str | None:
    """`name` tidied, if it is a relative path that stays inside its folder."""
    path = PurePosixPath(name)
    inside = not path.is_absolute() and ".." not in path.parts and "\0" not in name
    return str(path) if inside else None


def beside(pipeline: str | None, name: str) -> str:
    """The path from the main pipeline of what `pipeline` calls `name`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(pipeline or ""), name))


def pack(files: Files) -> tuple[str, bytes]:
    """The digest and the bytes of a bundle."""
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

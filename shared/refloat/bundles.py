"""The files that travel with a pipeline and are laid out in each attempt's working folder."""

import base64
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from pydantic import TypeAdapter

from refloat import document, limits
from refloat.errors import Refused
from refloat.events import EncodedFile

Files: TypeAlias = dict[str, str | EncodedFile]

_LITTER = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints"}


def inner_path(name: str) -> str | None:
    """`name` tidied, if it is a relative path that stays inside its folder."""
    path = PurePosixPath(name)
    inside = not path.is_absolute() and ".." not in path.parts and "\0" not in name
    return str(path) if inside else None


def read_source(path: Path) -> tuple[str, Files]:
    """A pipeline's text, and those of the files it lists that lie beside it.

    Raises Refused if it is not text. Any other fault in it is the compiler's to report, with all
    the rest.
    """
    try:
        with path.open("rb") as stream:
            source = document.decode(stream.read(limits.SOURCE_BYTES + 1))
        return source, _read_files(path.parent, source)
    except document.Unreadable as error:
        raise Refused("invalid", f"{path}: {error}. {error.problem.fix}", [error.problem]) from None
    except OSError as error:
        raise Refused("invalid", f"cannot read {error.filename}: {error.strerror}") from None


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


def _read_files(folder: Path, source: str) -> Files:
    files: Files = {}
    room = limits.FILES_BYTES
    for listed in _listed(source):
        for path in _walk(folder / listed):
            room -= path.stat().st_size
            if room < 0 or len(files) == limits.FILES_COUNT:
                raise Refused(
                    "invalid",
                    f"files: with {path} there are more than {limits.FILES_COUNT:,} files or "
                    f"{limits.FILES_BYTES // limits.MIB} MiB. List only code there, and have a "
                    "task fetch the data.",
                )
            files[path.relative_to(folder).as_posix()] = EncodedFile(
                base64=base64.b64encode(path.read_bytes()), executable=os.access(path, os.X_OK)
            )
    return files


def _listed(source: str) -> list[str]:
    try:
        trees = document.parse(source)[0] if "files" in source else []
    except document.Unreadable:
        return []
    if not trees or not isinstance(trees[0], document.Mapping):
        return []
    listed = trees[0].entries.get("files")
    items = listed.items if isinstance(listed, document.Sequence) else [listed]
    names = (inner_path(item.text) for item in items if isinstance(item, document.Scalar))
    return [name for name in names if name and name != "."]


def _walk(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if child.name not in _LITTER:
                yield from _walk(child)
    elif path.is_file():
        yield path

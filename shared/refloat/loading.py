"""Reads a pipeline on the client's machine, with everything that must travel with it.

Only what stops the reading is raised here. Any other fault is the compiler's to report, with all
the rest.
"""

import base64
import io
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from refloat import document, limits, sdk
from refloat.bundles import Files, beside, inner_path
from refloat.document import Tree
from refloat.errors import Refused
from refloat.events import EncodedFile

_LITTER: Final = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints"}
_PIPELINES: Final = 200


@dataclass
class Loaded:
    name: str
    source: str
    files: Files = field(default_factory=dict)
    pipelines: dict[str, str] = field(default_factory=dict)


def load(pipeline: object) -> Loaded:
    """From a path, which may be `file.py:name`, or from an object of an SDK. Raises Refused."""
    if not isinstance(pipeline, str | os.PathLike):
        return Loaded(*sdk.compile_object(pipeline))
    path = Path(pipeline)
    if "\n" in str(path):
        raise Refused("invalid", "a pipeline is given by its file's path, and this is its text")
    try:
        loaded = Loaded(path.name.partition(".")[0], _read(path, None))
        _gather(loaded, path.parent)
    except OSError as error:
        raise Refused("invalid", f"cannot read {error.filename}: {error.strerror}") from None
    return loaded


def _read(path: Path, file: str | None) -> str:
    script, _, name = str(path).rpartition(".py:")
    if script or path.suffix == ".py":
        return sdk.compile_file(Path(f"{script}.py") if script else path, name if script else "")
    with path.open("rb") as stream:
        data = stream.read(limits.SOURCE_BYTES + 1)
    try:
        return document.decode(_unpacked(data, path))
    except document.Unreadable as error:
        error.problem.file = file
        raise Refused("invalid", f"{path}: {error}. {error.problem.fix}", [error.problem]) from None


def _unpacked(data: bytes, path: Path) -> bytes:
    """KFP's clients take a zip or a tar.gz around the pipeline."""
    try:
        if data.startswith(b"PK\x03\x04"):
            with (
                zipfile.ZipFile(io.BytesIO(data)) as zipped,
                zipped.open(_choose(zipped.namelist(), path)) as member,
            ):
                return member.read(limits.SOURCE_BYTES + 1)
        if data.startswith(b"\x1f\x8b"):
            stream = zlib.decompressobj(31)
            tar = stream.decompress(data, 2 * limits.SOURCE_BYTES)
            if not stream.eof:
                raise EOFError("it is cut short, or too large")
            with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
                names = [entry.name for entry in archive if entry.isfile()]
                return (archive.extractfile(_choose(names, path)) or io.BytesIO()).read()
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise Refused(
            "invalid", f"{path}: the package cannot be read ({error}). Make it again."
        ) from None
    return data


def _choose(names: list[str], path: Path) -> str:
    visible = [name for name in names if not Path(name).name.startswith(".")]
    found = [name for name in visible if name.endswith((".yaml", ".yml", ".json"))]
    found = [name for name in found if Path(name).name == "pipeline.yaml"] or found
    if len(found) != 1:
        message = (
            f"{path} holds {len(found)} YAML or JSON files. Pack one, or name it pipeline.yaml."
        )
        raise Refused("invalid", message)
    return found[0]


def _gather(loaded: Loaded, folder: Path) -> None:
    room = limits.FILES_BYTES
    pending: list[tuple[str | None, str]] = [(None, loaded.source)]
    for own, source in pending:
        top = _top(source)
        for name in (beside(own, named) for named in _named_pipelines(top)):
            exists = (folder / re.sub(r"(?<=\.py):\w+$", "", name)).is_file()
            if name not in loaded.pipelines and exists and len(pending) <= _PIPELINES:
                loaded.pipelines[name] = _read(folder / name, name)
                pending.append((name, loaded.pipelines[name]))
        for listed in _listed_files(top):
            for name, path in _walk(beside(own, listed), folder):
                room -= 0 if name in loaded.files else path.stat().st_size
                if room < 0 or len(loaded.files) == limits.FILES_COUNT:
                    raise Refused(
                        "invalid",
                        f"files: with {path} there are more than {limits.FILES_COUNT:,} files or "
                        f"{limits.FILES_BYTES // limits.MIB} MiB. List only code there, and have a "
                        "task fetch the data.",
                    )
                content = base64.b64encode(path.read_bytes())
                loaded.files[name] = EncodedFile(
                    base64=content, executable=os.access(path, os.X_OK)
                )


def _top(source: str) -> dict[str, Tree]:
    if "files" not in source and "pipeline" not in source:
        return {}
    try:
        trees = document.parse(source)[0]
    except document.Unreadable:
        return {}
    return _entries(trees[0] if trees else None)


def _entries(tree: Tree | None) -> dict[str, Tree]:
    return tree.entries if isinstance(tree, document.Mapping) else {}


def _named_pipelines(group: dict[str, Tree]) -> Iterator[str]:
    for task in (*_entries(group.get("tasks")).values(), *_entries(group.get("finally")).values()):
        if (
            isinstance(named := _entries(task).get("pipeline"), document.Scalar)
            and "\0" not in named.text
        ):
            yield named.text
        yield from _named_pipelines(_entries(task))


def _listed_files(top: dict[str, Tree]) -> list[str]:
    listed = top.get("files")
    items = listed.items if isinstance(listed, document.Sequence) else [listed]
    names = (inner_path(item.text) for item in items if isinstance(item, document.Scalar))
    return [name for name in names if name and name != "."]


def _walk(name: str, folder: Path) -> Iterator[tuple[str, Path]]:
    if (path := folder / name).is_dir():
        for child in sorted(path.iterdir()):
            if child.name not in _LITTER:
                yield from _walk(f"{name}/{child.name}", folder)
    elif path.is_file():
        yield name, path

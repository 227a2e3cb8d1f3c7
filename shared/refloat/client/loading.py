"""Reads a pipeline on the client's machine, with everything that must travel with it.

Only what stops the reading is raised here. Any other fault is the compiler's to report, with all
the rest.
"""

import base64
import hashlib
import io
import json
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from refloat.client import python_sources
from refloat.client.project_files import ProjectFiles
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.documents import yaml_tree
from refloat.documents.yaml_tree import Tree
from refloat.protocol.bundles import Files, beside, inner_path
from refloat.protocol.events import EncodedFile

_PIPELINES: Final = 200


@dataclass
class Loaded:
    name: str
    source: str
    files: Files = field(default_factory=dict)
    pipelines: dict[str, str] = field(default_factory=dict)
    file: str | None = None
    """The absolute path that it was loaded from."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of each file that went into it, by its absolute path."""
    left_behind: list[str] = field(default_factory=list)
    """What `files` would have taken if git did not ignore it."""

    def note(self, path: Path, data: bytes) -> bytes:
        self.digests[os.path.abspath(path)] = hashlib.sha256(data).hexdigest()[:32]  # noqa: PTH100
        return data


def load(pipeline: object, *, runs_python: bool = True) -> Loaded:
    """From a path, which may be `file.py:name`, text, a mapping or an SDK's object.

    Without `runs_python`, a Python file gives only its digest. Raises Refused.
    """
    try:
        if isinstance(pipeline, Mapping):
            loaded, folder = Loaded(str(pipeline.get("name", "run")), _as_json(pipeline)), Path()
        elif isinstance(pipeline, str) and _is_text(pipeline):
            loaded, folder = Loaded("run", pipeline), Path()
        elif isinstance(pipeline, str | os.PathLike):
            path = Path(pipeline)
            loaded, folder = Loaded(path.name.partition(".")[0], ""), path.parent
            loaded.file = os.path.abspath(path)  # noqa: PTH100  A link has its own neighbours.
            loaded.source = _read(loaded, path, None, runs_python)
        else:
            return Loaded(*python_sources.compile_object(pipeline))
        _gather(loaded, folder, runs_python)
    except OSError as error:
        raise Refused("invalid", f"cannot read {error.filename}: {error.strerror}") from None
    return loaded


def _is_text(given: str) -> bool:
    """Unlike pathlib, os.path does not raise for a name that is too long."""
    return bool(re.search(r"\n|: |^\s*\{", given)) and not os.path.exists(given)  # noqa: PTH110


def _as_json(pipeline: Mapping[str, object]) -> str:
    try:
        return json.dumps(dict(pipeline), indent=1, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Refused("invalid", f"the pipeline is not JSON: {error}.") from None


def _read(loaded: Loaded, path: Path, file: str | None, runs_python: bool) -> str:
    script, _, name = str(path).rpartition(".py:")
    if script or path.suffix == ".py":
        path = Path(f"{script}.py") if script else path
        source, modules = (
            python_sources.compile_file(path, name if script else "") if runs_python else ("", [])
        )
        for each in (path, *modules):
            loaded.note(each, each.read_bytes())
        return source
    with path.open("rb") as stream:
        data = loaded.note(path, stream.read(limits.SOURCE_BYTES + 1))
    try:
        return yaml_tree.decode(_unpacked(data, path))
    except yaml_tree.Unreadable as error:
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


def _gather(loaded: Loaded, folder: Path, runs_python: bool) -> None:
    room = limits.FILES_BYTES
    pending: list[tuple[str | None, str]] = [(None, loaded.source)]
    for own, source in pending:
        groups = list(_groups(_top(source)))
        for name in (beside(own, named) for named in _named_pipelines(groups)):
            exists = (folder / re.sub(r"(?<=\.py):\w+$", "", name)).is_file()
            if name not in loaded.pipelines and exists and len(pending) <= _PIPELINES:
                loaded.pipelines[name] = _read(loaded, folder / name, name, runs_python)
                pending.append((name, loaded.pipelines[name]))
        project = ProjectFiles(folder / beside(own, "."))
        lists = dict.fromkeys(filter(None, map(_listed_files, groups)))
        for name in (beside(own, found) for each in lists for found in project.select(each)):
            if name in loaded.files:
                continue
            room -= (path := folder / name).stat().st_size
            if room < 0 or len(loaded.files) == limits.FILES_COUNT:
                raise Refused(
                    "invalid",
                    f"files: with {path} there are more than {limits.FILES_COUNT:,} files or "
                    f"{limits.FILES_BYTES // limits.MIB} MiB. List only code there, and pass the "
                    "data as a `path` parameter.",
                )
            content = base64.b64encode(loaded.note(path, path.read_bytes()))
            loaded.files[name] = EncodedFile(base64=content, executable=os.access(path, os.X_OK))
        left = (beside(own, name) for name in sorted(project.left_behind))
        loaded.left_behind += (name for name in left if name not in loaded.files)


def _top(source: str) -> dict[str, Tree]:
    if "files" not in source and "pipeline" not in source:
        return {}
    try:
        trees = yaml_tree.parse(source)[0]
    except yaml_tree.Unreadable:
        return {}
    return _entries(trees[0] if trees else None)


def _entries(tree: Tree | None) -> dict[str, Tree]:
    return tree.entries if isinstance(tree, yaml_tree.Mapping) else {}


def _groups(group: dict[str, Tree]) -> Iterator[dict[str, Tree]]:
    """The fields of a pipeline, of its `defaults`, and of each task at any depth."""
    yield group
    yield _entries(group.get("defaults"))
    for task in (*_entries(group.get("tasks")).values(), *_entries(group.get("finally")).values()):
        yield from _groups(_entries(task))


def named_pipelines(source: str) -> Iterator[str]:
    """The paths that a source's tasks give under `pipeline`."""
    return _named_pipelines(list(_groups(_top(source))))


def _named_pipelines(groups: list[dict[str, Tree]]) -> Iterator[str]:
    for fields in groups[2:]:
        if isinstance(named := fields.get("pipeline"), yaml_tree.Scalar) and "\0" not in named.text:
            yield named.text


def _listed_files(fields: dict[str, Tree]) -> tuple[str, ...]:
    listed = fields.get("files")
    items = listed.items if isinstance(listed, yaml_tree.Sequence) else [listed]
    texts = (item.text for item in items if isinstance(item, yaml_tree.Scalar))
    return tuple(text for text in texts if text and inner_path(text.removeprefix("!")))

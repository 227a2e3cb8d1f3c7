"""Reads a pipeline on the user's machine, with the files and other pipelines that it names.

The services cannot read the user's disk, so all of that travels in the submission. This module
raises only for what keeps it from reading. It leaves every other mistake to the compiler, which
reports them all together.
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
from refloat.protocol.bundles import Files, inner_path, path_from_main
from refloat.protocol.events import EncodedFile

_MAX_PIPELINES: Final = 200
"""How many pipelines are read besides the main one."""


@dataclass
class Loaded:
    """A pipeline that is ready to submit. `name` is only the start of a generated run id."""

    name: str
    source: str
    files: Files = field(default_factory=dict)
    pipelines: dict[str, str] = field(default_factory=dict)
    """The source of each pipeline that a task names, by its path from the main one."""
    file: str | None = None
    """The absolute path that it was loaded from."""
    digests: dict[str, str] = field(default_factory=dict)
    """The digest of each file that was read for it, by the file's absolute path."""
    git_ignored: list[str] = field(default_factory=list)
    """The paths that `files` selects, and that were left out because git ignores them."""

    def record_digest(self, path: Path, data: bytes) -> bytes:
        """Remember the digest of a file that was read, and return its data."""
        self.digests[os.path.abspath(path)] = hashlib.sha256(data).hexdigest()[:32]  # noqa: PTH100
        return data


def load(pipeline: object, *, runs_python: bool = True) -> Loaded:
    """Load a pipeline from a path, `file.py:name`, text, a mapping or an SDK's object.

    Without `runs_python`, a Python file is not executed, and only its digest is recorded. Raises
    Refused.
    """
    try:
        if isinstance(pipeline, Mapping):
            loaded, folder = (
                Loaded(str(pipeline.get("name", "run")), _mapping_as_source(pipeline)),
                Path(),
            )
        elif isinstance(pipeline, str) and _is_text(pipeline):
            loaded, folder = Loaded("run", pipeline), Path()
        elif isinstance(pipeline, str | os.PathLike):
            path = Path(pipeline)
            loaded, folder = Loaded(path.name.partition(".")[0], ""), path.parent
            # Symbolic links are not resolved, because `files` are looked for beside the link.
            loaded.file = os.path.abspath(path)  # noqa: PTH100
            loaded.source = _read(loaded, path, None, runs_python)
        else:
            return Loaded(*python_sources.compile_object(pipeline))
        _add_dependencies(loaded, folder, runs_python)
    except OSError as error:
        raise Refused("invalid", f"cannot read {error.filename}: {error.strerror}") from None
    return loaded


def _is_text(given: str) -> bool:
    """Whether a string is a pipeline's source, and not a path.

    It uses os.path, because pathlib raises an error for a name that is too long.
    """
    return bool(re.search(r"\n|: |^\s*\{", given)) and not os.path.exists(given)  # noqa: PTH110


def _mapping_as_source(pipeline: Mapping[str, object]) -> str:
    try:
        return json.dumps(dict(pipeline), indent=1, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Refused("invalid", f"the pipeline is not JSON: {error}.") from None


def _read(loaded: Loaded, path: Path, file: str | None, runs_python: bool) -> str:
    """One pipeline's source. `file` is its name in problems, or None for the main one."""
    script, _, name = str(path).rpartition(".py:")
    if script or path.suffix == ".py":
        path = Path(f"{script}.py") if script else path
        source, modules = (
            python_sources.compile_file(path, name if script else "") if runs_python else ("", [])
        )
        for each in (path, *modules):
            loaded.record_digest(each, each.read_bytes())
        return source
    with path.open("rb") as stream:
        data = loaded.record_digest(path, stream.read(limits.SOURCE_BYTES + 1))
    try:
        return yaml_tree.decode(_unpacked(data, path))
    except yaml_tree.Unreadable as error:
        error.problem.file = file
        raise Refused("invalid", f"{path}: {error}. {error.problem.fix}", [error.problem]) from None


def _unpacked(data: bytes, path: Path) -> bytes:
    """The pipeline inside a zip or a tar.gz, which KFP's clients accept too, or else `data`."""
    try:
        if data.startswith(b"PK\x03\x04"):
            with (
                zipfile.ZipFile(io.BytesIO(data)) as zipped,
                zipped.open(_pipeline_in_package(zipped.namelist(), path)) as member,
            ):
                return member.read(limits.SOURCE_BYTES + 1)
        if data.startswith(b"\x1f\x8b"):
            stream = zlib.decompressobj(31)  # 31 selects the gzip format.
            tar = stream.decompress(data, 2 * limits.SOURCE_BYTES)
            if not stream.eof:
                raise EOFError("it is cut short, or too large")
            with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
                names = [entry.name for entry in archive if entry.isfile()]
                return (
                    archive.extractfile(_pipeline_in_package(names, path)) or io.BytesIO()
                ).read()
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise Refused(
            "invalid", f"{path}: the package cannot be read ({error}). Make it again."
        ) from None
    return data


def _pipeline_in_package(names: list[str], path: Path) -> str:
    visible = [name for name in names if not Path(name).name.startswith(".")]
    found = [name for name in visible if name.endswith((".yaml", ".yml", ".json"))]
    found = [name for name in found if Path(name).name == "pipeline.yaml"] or found
    if len(found) != 1:
        message = (
            f"{path} holds {len(found)} YAML or JSON files. Pack one, or name it pipeline.yaml."
        )
        raise Refused("invalid", message)
    return found[0]


def _add_dependencies(loaded: Loaded, folder: Path, runs_python: bool) -> None:
    """Read the pipelines that tasks name, at any depth, and what each lists under `files`."""
    bytes_left = limits.FILES_BYTES
    pending: list[tuple[str | None, str]] = [(None, loaded.source)]
    for caller, source in pending:  # The list grows as pipelines are found.
        field_sets = list(_field_sets(_top_level_fields(source)))
        for name in (path_from_main(caller, named) for named in _named_pipelines(field_sets)):
            exists = (folder / re.sub(r"(?<=\.py):\w+$", "", name)).is_file()
            if name not in loaded.pipelines and exists and len(pending) <= _MAX_PIPELINES:
                loaded.pipelines[name] = _read(loaded, folder / name, name, runs_python)
                pending.append((name, loaded.pipelines[name]))
        project = ProjectFiles(folder / path_from_main(caller, "."))
        lists = dict.fromkeys(filter(None, map(_listed_files, field_sets)))
        for name in (
            path_from_main(caller, found) for each in lists for found in project.select(each)
        ):
            if name in loaded.files:
                continue
            path = folder / name
            bytes_left -= path.stat().st_size
            if bytes_left < 0 or len(loaded.files) == limits.FILES_COUNT:
                raise Refused(
                    "invalid",
                    f"files: with {path} there are more than {limits.FILES_COUNT:,} files or "
                    f"{limits.FILES_BYTES // limits.MIB} MiB. List only code there, and pass the "
                    "data as a `path` parameter.",
                )
            content = base64.b64encode(loaded.record_digest(path, path.read_bytes()))
            loaded.files[name] = EncodedFile(base64=content, executable=os.access(path, os.X_OK))
        ignored = (path_from_main(caller, name) for name in sorted(project.git_ignored))
        loaded.git_ignored += (name for name in ignored if name not in loaded.files)


def _top_level_fields(source: str) -> dict[str, Tree]:
    """The fields of a source's first document, or none if it cannot name other files."""
    if "files" not in source and "pipeline" not in source:
        return {}
    try:
        trees = yaml_tree.parse(source)[0]
    except yaml_tree.Unreadable:
        return {}
    return _entries(trees[0] if trees else None)


def _entries(tree: Tree | None) -> dict[str, Tree]:
    return tree.entries if isinstance(tree, yaml_tree.Mapping) else {}


def _field_sets(fields: dict[str, Tree]) -> Iterator[dict[str, Tree]]:
    """The fields of a pipeline, of its `defaults`, and of each task at any depth."""
    yield fields
    yield _entries(fields.get("defaults"))
    for task in (
        *_entries(fields.get("tasks")).values(),
        *_entries(fields.get("finally")).values(),
    ):
        yield from _field_sets(_entries(task))


def named_pipelines(source: str) -> Iterator[str]:
    """The paths that a source's tasks give in their `pipeline` field."""
    return _named_pipelines(list(_field_sets(_top_level_fields(source))))


def _named_pipelines(field_sets: list[dict[str, Tree]]) -> Iterator[str]:
    for fields in field_sets[2:]:  # The first two are the pipeline's own and its `defaults`.
        if isinstance(named := fields.get("pipeline"), yaml_tree.Scalar) and "\0" not in named.text:
            yield named.text


def _listed_files(fields: dict[str, Tree]) -> tuple[str, ...]:
    """The patterns under `files`, without any that would reach outside the folder."""
    listed = fields.get("files")
    items = listed.items if isinstance(listed, yaml_tree.Sequence) else [listed]
    texts = (item.text for item in items if isinstance(item, yaml_tree.Scalar))
    return tuple(text for text in texts if text and inner_path(text.removeprefix("!")))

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
import shutil
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Final

from refloat.client import flyte_sources, python_sources, python_steps
from refloat.client.codebase_files import CodebaseFiles
from refloat.client.python_codebases import LocalCodebase, find_root
from refloat.client.templates import as_source, find_used
from refloat.common import limits
from refloat.common.credentials import check_code
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.config.settings import load_settings
from refloat.documents import yaml_tree
from refloat.documents.yaml_tree import Tree
from refloat.protocol.bundles import Files, inner_path, path_from_main
from refloat.protocol.events import VERSION_PATTERN, EncodedFile, Git, RunSubmitted
from refloat.steps.decorators import definition_of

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
    templates: list[str] = field(default_factory=list)
    """The absolute paths at which Argo's templates were looked for."""
    git_ignored: list[str] = field(default_factory=list)
    """The paths that `files` selects, and that were left out because git ignores them."""
    git: Git | None = None
    codebase: LocalCodebase | None = None
    """What its Python steps need."""
    given: dict[str, Json] = field(default_factory=dict)
    """Values for parameters, which tracing it has made. An artifact's URI is a local path."""
    converted: set[str] = field(default_factory=set)
    """Those in `given` that stand for the user's own values. The others come from its code."""
    declared: set[str] = field(default_factory=set)
    """The names of a traced pipeline's parameters."""
    reloads: bool = False
    """Whether loading `file` again gives the same pipeline, apart from what has been edited."""
    version: str | None = None
    """The stored version that it is, as `name@3`. `stored_versions.py` fetches all the rest."""
    stored: RunSubmitted | None = None
    named_versions: set[str] = field(default_factory=set)
    """The stored versions that its tasks name, and that are yet to be fetched."""

    @cached_property
    def scratch(self) -> Path:
        """A folder that lasts as long as this object."""
        folder = tempfile.mkdtemp(prefix="refloat-")
        weakref.finalize(self, shutil.rmtree, folder, True)
        return Path(folder)

    def record_digest(self, path: Path, data: bytes) -> bytes:
        """Remember the digest of a file that was read, and return its data."""
        self.digests[os.path.abspath(path)] = hashlib.sha256(data).hexdigest()[:32]  # noqa: PTH100
        return data


def load(
    pipeline: object, params: Mapping[str, object] | None = None, *, runs_python: bool = True
) -> Loaded:
    """Load a pipeline from a path, `file.py:name`, text, a mapping, a function or an SDK's object.

    Without `runs_python`, a Python file is not executed, and only its digest is recorded. Raises
    Refused.
    """
    if isinstance(pipeline, Loaded):
        return pipeline
    if flyte_sources.is_entity(pipeline):
        pipeline = flyte_sources.file_of(pipeline)
    try:
        if definition_of(pipeline):
            loaded, folder = _load_function(pipeline, params or {})
        elif isinstance(pipeline, Mapping):
            loaded, folder = (
                Loaded(str(pipeline.get("name", "run")), _mapping_as_source(pipeline)),
                Path(),
            )
        elif isinstance(pipeline, str) and _is_text(pipeline):
            loaded, folder = Loaded("run", pipeline), Path()
        elif isinstance(pipeline, str | os.PathLike):
            if _is_version(name := os.fspath(pipeline), Path()):
                return Loaded(name.partition("@")[0], "", version=name)
            path = Path(pipeline)
            loaded, folder = Loaded(path.name.partition(".")[0], ""), path.parent
            # Symbolic links are not resolved, because `files` are looked for beside the link.
            loaded.file = os.path.abspath(path)  # noqa: PTH100
            loaded.source, loaded.reloads = _read(loaded, path, None, runs_python), True
            folder = loaded.codebase.root if loaded.codebase else folder
        else:
            return Loaded(*python_sources.compile_object(pipeline))
        _add_dependencies(loaded, folder, runs_python)
        if loaded.codebase:
            read_codebase(loaded.codebase)
    except OSError as error:
        message = f"cannot read {error.filename}: {error.strerror}"
        if str(pipeline) == str(error.filename) and _is_version(f"{pipeline}@latest", Path()):
            message += f". For a stored pipeline, write {pipeline}@latest"
        raise Refused("invalid", message) from None
    return loaded


def add_templates(
    loaded: Loaded, paths: list[str], earlier: Mapping[str, str] | None = None
) -> None:
    """Add the templates that it uses, from `paths` or else from a run's `earlier` pipelines."""
    if not (paths or earlier):
        return
    if loaded.version:
        raise Refused("invalid", f"templates: {loaded.version} has its own. Leave them out.")
    folder, by_file = Path(loaded.file or "./_").absolute().parent, defaultdict(list)
    try:
        for document in find_used(
            [loaded.source, *loaded.pipelines.values()], paths, earlier or {}
        ):
            by_file[document.file].append(document)
        for file, documents in by_file.items():
            if is_local := file not in (earlier or ()):
                loaded.record_digest(Path(file), Path(file).read_bytes())
            name = os.path.relpath(file, folder) if is_local else file
            # An earlier file may have the name of one that has just been read.
            while name in loaded.pipelines:
                name += "~"
            loaded.pipelines[name] = as_source(documents)
    except OSError as error:
        message = f"templates: cannot read {error.filename}: {error.strerror}"
        raise Refused("invalid", message) from None
    loaded.templates = list(dict.fromkeys([*loaded.templates, *paths]))


def read_codebase(codebase: LocalCodebase) -> None:
    scan_codebase(codebase)
    codebase.complete()


def scan_codebase(codebase: LocalCodebase) -> None:
    settings = load_settings()
    codebase.scan([settings.home, *([Path(settings.store)] if settings.store else [])])


def _load_function(pipeline: object, params: Mapping[str, object]) -> tuple[Loaded, Path]:
    """Also returns the folder that its `files` are relative to."""
    definition = definition_of(pipeline)
    assert definition is not None
    file, loaded = python_steps.file_of(definition), Loaded(definition.name, "")
    folder = file.parent if file else Path.cwd()
    codebase = loaded.codebase = LocalCodebase(find_root(folder))
    described = python_steps.describe_function(pipeline, params, folder, loaded.scratch)
    loaded.source, loaded.converted = (
        _take(loaded, codebase, described),
        described["given"].keys() & params.keys(),
    )
    if file is None:
        codebase.codebase.folder = codebase.name_of(folder) or "."
        return loaded, folder
    name = python_steps.name_in_file(pipeline, definition)
    loaded.file, loaded.reloads = (
        f"{file}:{name}" if name else str(file),
        bool(name and described["is_as_saved"]),
    )
    return loaded, codebase.root


def _take(loaded: Loaded, codebase: LocalCodebase, described: Json) -> str:
    """Add what a traced pipeline needs to `loaded`, and return its source."""
    codebase.add_roots(described["path"])
    codebase.codebase.python, codebase.codebase.main = described["version"], described["main"]
    codebase.calls += described["names"]
    for path, text in described["modules"].items():
        if name := codebase.name_of(path):
            codebase.modules[name] = text
    codebase.changed += (
        (codebase.name_of(path) or "", name) for path, name in described["changed"]
    )
    check_code(described["source"], *described["modules"].values(), variables=os.environ)
    loaded.given |= described["given"]
    source = json.loads(described["source"])
    loaded.declared = {*source["params"], *source.get("constants", ())}
    return str(described["source"])


def _read_steps(loaded: Loaded, path: Path, name: str, is_main: bool) -> str | None:
    """The source of a file's pipeline, or None if the file does not use Refloat's decorators."""
    path = Path(os.path.abspath(path))  # noqa: PTH100
    flyte_sources.refuse_version_2(path, text := path.read_bytes())
    if not python_steps.may_use_steps(text):
        return None
    main = Path(loaded.file).parent if loaded.file else Path.cwd()
    codebase = loaded.codebase or LocalCodebase(find_root(main))
    described = python_steps.describe_file(path, name, codebase.root, loaded.scratch)
    if described is None:
        return None
    if (described["given"] and not is_main) or codebase.name_of(path) is None:
        what = (
            "has a Path or a large value of its own"
            if described["given"]
            else "is in another codebase"
        )
        raise Refused(
            "invalid",
            f"{path} {what}, so no other pipeline's file can call it. Call it from Python.",
        )
    loaded.codebase = codebase
    if not (is_main or described.get("is_flyte")):
        codebase.codebase.folder = codebase.name_of(main) or "."
    return _take(loaded, codebase, described)


def _is_version(name: str, folder: Path) -> bool:
    """Whether a name is a stored version's, such as `nightly@3`, and no file's."""
    return bool(re.fullmatch(VERSION_PATTERN, name)) and not (folder / name).is_file()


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
        if runs_python and (source := _read_steps(loaded, path, name if script else "", not file)):
            loaded.record_digest(path, path.read_bytes())
            return source
        source, modules = (
            python_sources.compile_file(path, name if script else "") if runs_python else ("", [])
        )
        for each in (path, *modules):
            loaded.record_digest(each, each.read_bytes())
        return source
    with path.open("rb") as stream:
        data = loaded.record_digest(path, stream.read(limits.SOURCE_BYTES + 1))
    try:
        return yaml_tree.decode(unpacked(data, path))
    except yaml_tree.Unreadable as error:
        error.problem.file = file
        raise Refused("invalid", f"{path}: {error}. {error.problem.fix}", [error.problem]) from None


def unpacked(data: bytes, path: Path) -> bytes:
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
        own_folder = folder / path_from_main(caller, ".")
        loaded.named_versions.update(
            n for n in _named_pipelines(field_sets) if _is_version(n, own_folder)
        )
        for name in (path_from_main(caller, named) for named in _named_pipelines(field_sets)):
            exists = (folder / re.sub(r"(?<=\.py):\w+$", "", name)).is_file()
            if name not in loaded.pipelines and exists and len(pending) <= _MAX_PIPELINES:
                loaded.pipelines[name] = _read(loaded, folder / name, name, runs_python)
                pending.append((name, loaded.pipelines[name]))
        _add_steps(loaded, field_sets, folder)
        codebase = CodebaseFiles(own_folder)
        lists = dict.fromkeys(filter(None, map(_listed_files, field_sets)))
        for name in (
            path_from_main(caller, found) for each in lists for found in codebase.select(each)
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
        ignored = (path_from_main(caller, name) for name in sorted(codebase.git_ignored))
        loaded.git_ignored += (name for name in ignored if name not in loaded.files)


def _add_steps(loaded: Loaded, field_sets: list[dict[str, Tree]], folder: Path) -> None:
    """Note the functions that tasks call, and the files of requirements that they name."""
    calls = [text for fields in field_sets[2:] for text in _texts(fields.get("call"))]
    if calls and loaded.codebase is None:
        loaded.codebase = LocalCodebase(find_root(folder := folder.resolve()))
        loaded.codebase.codebase.folder = loaded.codebase.name_of(folder) or "."
        loaded.codebase.codebase.python = python_steps.version()
        loaded.codebase.add_roots([str(folder)])
    if loaded.codebase:
        loaded.codebase.calls += calls
        packages = (text for fields in field_sets for text in _texts(fields.get("packages")))
        loaded.codebase.requirements.update(
            each for each in packages if each.endswith((".txt", ".in"))
        )


def _texts(tree: Tree | None) -> list[str]:
    items = tree.items if isinstance(tree, yaml_tree.Sequence) else [tree]
    return [item.text for item in items if isinstance(item, yaml_tree.Scalar)]


def _top_level_fields(source: str) -> dict[str, Tree]:
    """The fields of a source's first document, or none if it cannot name other files."""
    if not any(word in source for word in ("files", "pipeline", "call")):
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
    texts = _texts(fields.get("files"))
    return tuple(text for text in texts if text and inner_path(text.removeprefix("!")))

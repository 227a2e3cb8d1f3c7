"""Reads a task's outputs: values are parsed, and paths are put in the content store.

An output is normally the file of its name in the outputs folder. A task that uses an SDK, as a KFP
component does, may also write a *report*: a JSON file that gives values, and the metadata and
locations of artifacts.

All outputs are read and checked before any file is moved to the store. This module does blocking
I/O. It runs in the executor, or on the direct route in a pod's helper.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, suggest
from refloat.common.values import (
    ValueType,
    artifact,
    check_json,
    conform,
    from_text,
    map_artifacts,
    valid_unicode,
)
from refloat.plan.model import Output, Task
from refloat.plan.terms import ABSENT, Address
from refloat.protocol.bundles import inner_path
from refloat.protocol.file_trees import Tree, list_tree
from refloat.protocol.internal import Member
from refloat_executor.failures import Failed, facts
from refloat_executor.masking import Mask
from refloat_executor.metrics.meter import METRICS_FOLDER
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.owners import CONTENT

_MAX_UNDECLARED: Final = 100
"""How many entries of the outputs folder are kept although no output declares them."""


@dataclass
class _PendingArtifact:
    """An artifact that is listed and not yet stored. Storing it sets the URI in `value`."""

    value: Json
    name: str
    tree: Tree
    inner: str | None
    """Its path in the outputs folder, if that is where the task wrote it."""


@dataclass
class OutputCollector:
    """Reads the outputs of one attempt. Call either `collect` or `collect_partial`, once."""

    task: Task
    folder: Path
    """The attempt's folder, as this process sees it."""
    root: str
    """The attempt's folder, as the task saw it."""
    seen_at: str
    """The outputs folder, as the task saw it."""
    content: ContentStore
    owner: str
    """The owner of the stored content, which is the run's folder in the store."""
    in_pod: bool = False
    """Whether the task ran in a pod. Only files in the attempt's folder may then be read."""
    mask: Mask | None = None
    """None in a pod's helper, which does not know the secrets."""
    host_path: Callable[[str], Path] = Path
    """Maps an absolute path that a process saw to the executor's path."""
    digests: dict[Path, str] = field(default_factory=dict)
    """The digests that are known already, so that those files need not be read again."""
    undeclared: dict[str, Json] = field(default_factory=dict)
    """After `collect`, the files that no output declares. One may be a misnamed model."""
    _is_lenient: bool = False
    """Whether an entry that cannot be stored, such as a broken link, is skipped and no error."""
    _pending: list[_PendingArtifact] = field(default_factory=list)
    _claimed_entries: set[str] = field(default_factory=set)
    """The entries of the outputs folder that belong to some output."""

    def collect(self) -> dict[str, Json]:
        """Store and return the outputs of a task that succeeded.

        If one is missing or invalid, this raises Failed before it has moved any file, so that a new
        collector's `collect_partial` still finds them all.
        """
        values: dict[str, Json] = {}
        name = self.task.report or ""  # The output that is being read, for the error message.
        try:
            report = self._read_report()
            for name, output in self.task.outputs.items():
                values[name] = self._read(name, output, report)
            if self.task.report:
                self._add_sibling_files(values)
        except Invalid as error:
            # The message may quote a truncated value, and the mask would not recognise a part of a
            # secret.
            is_cut = (self.mask is None or self.mask) and "…" in error.message
            message = f"output {name}: {'its content is not valid' if is_cut else error.message}"
            raise Failed(facts("collect", "OutputInvalid", message, fix=error.fix)) from None
        undeclared = self._read_undeclared()
        stored = self._store({**undeclared, **values})
        self.undeclared = {name: stored.pop(name) for name in undeclared if name not in values}
        return stored

    def collect_partial(self) -> dict[str, Json]:
        """Store and return what a failed task wrote: each valid output, and any other file."""
        self._is_lenient = True
        report = None
        values: dict[str, Json] = {}
        with suppress(Invalid):
            report = self._read_report()
        for name, output in self.task.outputs.items():
            with suppress(Invalid, Failed, PermissionError):
                values[name] = self._read(name, output, report)
        values |= self._read_undeclared()
        return {n: value for n, value in self._store(values).items() if value != artifact(None, {})}

    def _read_undeclared(self) -> dict[str, Json]:
        self._is_lenient = True
        undeclared = {}
        for path in self._undeclared_entries()[:_MAX_UNDECLARED]:
            with suppress(Invalid, PermissionError):
                undeclared[_utf8_name(path.name)] = self._read_undeclared_entry(path)
        return undeclared

    def _read_undeclared_entry(self, path: Path) -> Json:
        """An artifact, or masked text for an invalid value or a file that holds a secret."""
        output = self.task.outputs.get(path.name)
        is_value = output is not None and output.type != "path"
        with suppress(Invalid):
            text = _read_text(self._output_path(path.name)) if is_value or self.mask else ""
            if is_value or (self.mask and self.mask.text(text) != text):
                return self.mask.text(text) if self.mask else text
        return self._artifact(path, path.name, {})

    def _read(self, name: str, output: Output, report: Json) -> Json:
        if output.many:
            value = self._find_artifacts(name, output)
        elif output.type == "path":
            value = self._find_artifact(name, output, report)
        else:
            value = self._read_value(name, output, output.type, report)
            value = map_artifacts(value, self._step_artifact) if self.task.step else value
        self._claimed_entries.add(name)
        return value

    def _step_artifact(self, written: Json) -> Json:
        """An artifact in a Python step's result, whose URI is so far its path."""
        inside = str(written["uri"]).removeprefix(f"{self.seen_at}/")
        if inner_path(inside) != inside:
            raise Invalid("a path in it is not among the step's outputs")
        path = self._output_path(inside)
        return self._artifact(path, path.name, written["metadata"])

    def _store(self, values: dict[str, Json]) -> dict[str, Json]:
        """Store the pending artifacts, and return `values` with their URIs filled in."""
        # Moving a file is cheaper than copying it. That is safe only if it is in the attempt's
        # folder, belongs to one artifact, and has no other hard link.
        uses = Counter(path for each in self._pending for m, path in each.tree if m.is_file)
        folder = self.folder.resolve()
        movable = {
            path
            for path, count in uses.items()
            if count == 1 and path.is_relative_to(folder) and path.stat().st_nlink == 1
        }
        location = self.content.store.location
        stored_at: dict[str, str] = {}
        for each in self._pending:
            for member, path in each.tree:
                member.digest = self.digests.get(path, "") if member.is_file else ""
            digest = self.content.put(each.tree, self.owner, movable)
            each.value["uri"] = self.content.uri(digest, each.name)
            for seen in {self.seen_at, f"{self.root}/outputs"} if each.inner else ():
                stored_at[f"{seen}/{each.inner}"] = f"{location}/{CONTENT}/{digest}/{each.name}"

        def relocate(text: str) -> str:
            """Replace paths in the attempt's temporary folder by paths in the store."""
            if f"{self.root}/" not in text:
                return text
            for seen in sorted(stored_at, key=len, reverse=True):
                text = text.replace(seen, stored_at[seen])
            fetched = rf"{re.escape(self.root)}/inputs/([0-9a-f]{{64}}/)"
            return re.sub(fetched, lambda found: f"{location}/{CONTENT}/{found[1]}", text)

        return {name: _map_text(v, relocate) for name, v in values.items() if v is not ABSENT}

    def _read_report(self) -> Json:
        if self.task.report is None or not (path := self._output_path(self.task.report)).exists():
            return None
        try:
            return json.loads(_read_text(path) or "null")
        except (ValueError, RecursionError) as error:
            raise Invalid(f"not JSON: {error}") from None

    def _read_value(self, name: str, output: Output, kind: ValueType, report: Json) -> Json:
        if (reported := _value_at(report, output.value_at)) is not None:
            return conform(reported, kind)
        if not self._output_path(name).exists():
            return self._missing(name, output)
        text = _read_text(self._output_path(name))
        return from_text(text if output.verbatim else text.removesuffix("\n"), kind)

    def _find_artifact(self, name: str, output: Output, report: Json) -> Json:
        """Find a `path` output, at the location in the report or else in the outputs folder."""
        metadata = _value_at(report, output.metadata_at)
        metadata = check_json(_without_nan(metadata)) if isinstance(metadata, dict) else {}
        locations = (_value_at(report, address) for address in output.location_at)
        location = next((place for place in locations if place and isinstance(place, str)), None)
        if location and "://" in location:
            return artifact(location, metadata)
        source = self._local_path(location) if location else self._output_path(name)
        if source is None and location and location.startswith(f"{self.root}/inputs/"):
            return artifact(self._input_uri(location), metadata)
        if source is None or not source.exists():
            self._missing(name, output)
            # A location outside the outputs folder is passed on, since the next task may be able to
            # read it.
            is_own = source is not None and source.is_relative_to(self.folder / "outputs")
            return artifact(None if is_own else location, metadata)
        # The file keeps the name that the task chose, since a reader may rely on its extension.
        is_named = source != self.folder / "outputs" and source.name not in ("", "..")
        return self._artifact(source, source.name if is_named else name, metadata)

    def _input_uri(self, location: str) -> str:
        """The URI of an input that the task has passed on as its output."""
        inner = location.removeprefix(f"{self.root}/inputs/")
        is_content = re.match("[0-9a-f]{64}/", inner)
        key = f"{CONTENT}/{inner}" if is_content else inner
        return f"{self.content.store.url}/{key}"

    def _find_artifacts(self, name: str, output: Output) -> Json:
        """Find a `[path]` output, which is a folder with an entry for each artifact."""
        if not self._output_path(name).exists():
            return self._missing(name, output)
        if not self._output_path(name).is_dir():
            raise Invalid("it is not a folder", "A [path] is a folder with an entry for each path.")
        # Numbers in names count as numbers, so part-10 comes after part-9.
        entries = sorted(
            self._output_path(name).iterdir(), key=lambda path: _natural_sort_key(path.name)
        )
        return [self._artifact(path, path.name, {}) for path in entries]

    def _artifact(self, source: Path, name: str, metadata: Json) -> Json:
        outputs = self.folder / "outputs"
        value = artifact(None, metadata)
        inner = source.relative_to(outputs).as_posix() if source.is_relative_to(outputs) else None
        if not (tree := self._list({_utf8_name(name): source})):
            raise Invalid("it is a broken link or a special file")
        self._pending.append(_PendingArtifact(value, name, tree, inner))
        self._claimed_entries.add((inner or "").partition("/")[0])
        return value

    def _add_sibling_files(self, values: dict[str, Json]) -> None:
        """Add the undeclared files in the outputs folder to the declared artifacts.

        An SDK gives a task a path for each artifact, but tasks also write to `path + ".pkl"`, or to
        other names in the same folder. Such a file is stored with the output whose name it begins
        with, or else with every artifact. A reader then finds it beside its own copy of the
        artifact.
        """
        paths = [name for name, output in self.task.outputs.items() if output.type == "path"]
        siblings: dict[str, dict[str, Path]] = {}
        for entry_path in self._undeclared_entries():
            named = sorted((name for name in paths if entry_path.name.startswith(name)), key=len)
            for name in named[-1:] or paths:
                siblings.setdefault(name, {})[entry_path.name] = entry_path
                self._claimed_entries.add(entry_path.name)
        for name, sources in siblings.items():
            own = next((each for each in self._pending if each.value is values[name]), None)
            # The task wrote nothing at the path itself. If it wrote exactly one file such as `path
            # + ".pkl"`, the path becomes a link to that file.
            if own is None and values[name]["uri"] is None:
                own = _PendingArtifact(values[name], name, [], name)
                self._pending.append(own)
                if len(extended := [each for each in sources if each.startswith(name)]) == 1:
                    own.tree.append((Member(name=name, size=0, link=extended[0]), Path()))
            if own:
                own.tree += self._list({n: path for n, path in sources.items() if n != own.name})
                own.tree.sort(key=lambda entry: entry[0].name)

    def _undeclared_entries(self) -> list[Path]:
        known = {*self._claimed_entries, self.task.report, METRICS_FOLDER}
        known |= {".values"} if self.task.step else set()  # It holds the files of `result`.
        return sorted(p for p in (self.folder / "outputs").glob("*") if p.name not in known)

    def _list(self, sources: dict[str, Path]) -> Tree:
        # A pod's links must stay in its folder: in a helper, one could lead to the store's
        # credentials.
        return list_tree(
            sources, self.folder.resolve() if self.in_pod else None, lenient=self._is_lenient
        )

    def _local_path(self, location: str) -> Path | None:
        """The local path of a location in the report, or None if only the container has it."""
        inside = location.removeprefix(f"{self.seen_at}/")
        if inside != location and ".." not in inside.split("/") and not inside.startswith("/"):
            return self._output_path(inside)
        if self.in_pod:
            return None
        if location.startswith("/"):
            return self.host_path(location)
        return self.folder / "work" / location

    def _missing(self, name: str, output: Output) -> Json:
        """ABSENT if the output is optional. Otherwise this raises Failed."""
        if output.optional:
            return ABSENT
        fix = f'Write it to "$REFLOAT_OUTPUTS/{name}".'
        written = {path.name for path in (self.folder / "outputs").glob("*")}
        if (close := suggest(name, written - self.task.outputs.keys(), "")).startswith("Did"):
            fix += f" The task wrote {close.removeprefix('Did you mean ').rstrip('?')}."
        message = f"the task exited 0 but did not write its output {name}"
        raise Failed(facts("collect", "OutputMissing", message, fix=fix))

    def _output_path(self, name: str) -> Path:
        path = self.folder / "outputs" / name
        if self.in_pod and not path.resolve().is_relative_to(self.folder.resolve()):
            raise Invalid(f"it links out of {self.root}", "Copy what it points to.")
        return path


def _utf8_name(name: str) -> str:
    if valid_unicode(name) != name:
        raise Invalid("an entry's name is not UTF-8 text", "Rename it.")
    return name


def _map_text(value: Json, change: Callable[[str], str]) -> Json:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _natural_sort_key(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), name)


def _read_text(path: Path) -> str:
    fix = "Declare it as a path."
    if not path.is_file():
        raise Invalid("it is not a file", fix)
    if path.stat().st_size > limits.VALUE_BYTES:
        raise Invalid(f"it is larger than {limits.VALUE_BYTES // limits.MIB} MiB", fix)
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        raise Invalid("it is not UTF-8 text", fix) from None


def _value_at(report: Json, address: Address | None) -> Json:
    """What the report has at `address`, or None."""
    for key in address or ():
        if isinstance(report, list):
            report = report[int(key)] if key.isdigit() and int(key) < len(report) else None
        else:
            report = report.get(key) if isinstance(report, dict) else None
    return report if address else None


def _without_nan(value: Json) -> Json:
    """Replace NaN and infinity by text. A metric may well be one, and JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value

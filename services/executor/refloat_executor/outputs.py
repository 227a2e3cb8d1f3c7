"""Reads what a task wrote: values are parsed, and paths go to the store. It blocks."""

import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from refloat import limits
from refloat.model import Json
from refloat.plan import Output, Task
from refloat.problems import Invalid, suggest
from refloat.terms import ABSENT, Address
from refloat.values import ValueType, artifact, check_json, conform, from_text
from refloat_executor.failures import Failed, facts
from refloat_executor.store import Store, check_links, copy


@dataclass
class Collector:
    task: Task
    folder: Path
    """The attempt's folder here."""
    seen_at: str
    """Where the task saw its outputs folder."""
    store: Store
    key: str
    in_pod: bool = False

    def collect(self) -> dict[str, Json]:
        name = self.task.report or ""
        try:
            report = self._read_report()
            values: dict[str, Json] = {}
            sources: dict[str, Path] = {}
            for name, output in self.task.outputs.items():
                if output.many:
                    values[name] = self._find_artifacts(name, output, sources)
                elif output.type == "path":
                    values[name] = self._find_artifact(name, output, report, sources)
                elif (value := self._read_value(name, output, output.type, report)) is not ABSENT:
                    values[name] = value
            # All are made whole before any is moved, since one may link to or lie in another.
            for name, source in sources.items():
                sources[name] = self._standalone(name, source)
        except Invalid as error:
            # What a task with secrets wrote is not quoted, because events are kept for good.
            detail = "its content is not valid" if self.task.secrets else error.message
            message = f"output {name}: {detail}"
            raise Failed(facts("collect", "OutputInvalid", message, fix=error.fix)) from None
        for name, source in sources.items():
            self.store.take(source, f"{self.key}/outputs/{name}")
        return values

    def _read_report(self) -> Json:
        if self.task.report is None or not (path := self._own(self.task.report)).exists():
            return None
        try:
            return json.loads(_read_text(path) or "null")
        except (ValueError, RecursionError) as error:
            raise Invalid(f"not JSON: {error}") from None

    def _read_value(self, name: str, output: Output, kind: ValueType, report: Json) -> Json:
        if (reported := _at(report, output.value_at)) is not None:
            return conform(reported, kind)
        if not self._own(name).exists():
            return self._missing(name, output)
        text = _read_text(self._own(name))
        return from_text(text if output.verbatim else text.removesuffix("\n"), kind)

    def _find_artifact(
        self, name: str, output: Output, report: Json, sources: dict[str, Path]
    ) -> Json:
        metadata = _at(report, output.metadata_at)
        metadata = check_json(_finite(metadata)) if isinstance(metadata, dict) else {}
        locations = (_at(report, address) for address in output.location_at)
        location = next((place for place in locations if place and isinstance(place, str)), None)
        if location and "://" in location:
            return artifact(location, metadata)
        key = self.store.key_of(location or "")
        if self.in_pod and key and not key.startswith(f"{self.key}/"):  # It passes on an input.
            return artifact(f"{self.store.url}/{key}", metadata)
        source = self._translate(location) if location else self._own(name)
        if source is None or not source.exists():
            self._missing(name, output)
            # A place that is not the task's own may mean something to the next task.
            is_own = source is not None and source.is_relative_to(self.folder / "outputs")
            return artifact(None if is_own else location, metadata)
        stored = self._stored_name(name, source, sources)
        sources[stored] = source
        return artifact(f"{self.store.url}/{self.key}/outputs/{stored}", metadata)

    def _stored_name(self, name: str, source: Path, sources: dict[str, Path]) -> str:
        """The name that the task chose, if it is free: a reader may go by its extension."""
        if not source.is_relative_to(folder := self.folder / "outputs") or source == folder:
            return name
        chosen = source.relative_to(folder)
        taken = {Path(other).parts[0] for other in sources} | (self.task.outputs.keys() - {name})
        return name if chosen.parts[0] in taken else chosen.as_posix()

    def _find_artifacts(self, name: str, output: Output, sources: dict[str, Path]) -> Json:
        if not self._own(name).exists():
            return self._missing(name, output)
        if not self._own(name).is_dir():
            raise Invalid("it is not a folder", "A [path] is a folder with an entry for each path.")
        # Numbers in names count as numbers, so part-10 comes after part-9.
        names = sorted((path.name for path in self._own(name).iterdir()), key=_natural)
        if any(entry.encode(errors="ignore").decode() != entry for entry in names):
            raise Invalid("an entry's name is not UTF-8 text", "Rename it.")
        sources.update({f"{name}/{entry}": self._own(f"{name}/{entry}") for entry in names})
        return [
            artifact(f"{self.store.url}/{self.key}/outputs/{name}/{entry}", {}) for entry in names
        ]

    def _translate(self, location: str) -> Path | None:
        """None for a place in the container, which is out of reach."""
        inside = location.removeprefix(f"{self.seen_at}/")
        if inside == location or ".." in inside.split("/") or inside.startswith("/"):
            return None if self.in_pod else self.folder / "work" / location
        return self._own(inside)

    def _standalone(self, name: str, source: Path) -> Path:
        """`source`, or a copy of it if it is not the task's own or holds links."""
        below = list(source.rglob("*")) if source.is_dir() else []
        for path in [source, *below]:
            if not path.is_file() and not path.is_dir():
                fix = "An output holds only files and folders, or links to them."
                raise Invalid(f"{path.name} is a broken link or a special file", fix)
        linked = any(path.is_symlink() for path in [source.parent, source, *below])
        if source == self._own(name) and not linked:
            return source
        target = self.folder / "scratch/copies" / name
        shutil.rmtree(target, ignore_errors=True)
        try:
            copy(source, target)
        except (shutil.Error, RecursionError):
            raise Invalid("its links cannot be followed", "Remove links that loop.") from None
        return target

    def _missing(self, name: str, output: Output) -> Json:
        if output.optional:
            return ABSENT
        fix = f'Write it to "$REFLOAT_OUTPUTS/{name}".'
        written = {path.name for path in (self.folder / "outputs").glob("*")}
        if (close := suggest(name, written - self.task.outputs.keys(), "")).startswith("Did"):
            fix += f" The task wrote {close.removeprefix('Did you mean ').rstrip('?')}."
        message = f"the task exited 0 but did not write its output {name}"
        raise Failed(facts("collect", "OutputMissing", message, fix=fix))

    def _own(self, name: str) -> Path:
        if self.in_pod:
            check_links(self.folder / "outputs" / name, self.folder)
        return self.folder / "outputs" / name


def _natural(name: str) -> str:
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


def _at(report: Json, address: Address | None) -> Json:
    for key in address or ():
        if isinstance(report, list):
            report = report[int(key)] if key.isdigit() and int(key) < len(report) else None
        else:
            report = report.get(key) if isinstance(report, dict) else None
    return report if address else None


def _finite(value: Json) -> Json:
    """A metric may well be NaN. JSON has no such number, so it is kept as text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value

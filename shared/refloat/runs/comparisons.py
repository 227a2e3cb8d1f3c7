"""Sets runs side by side: what went into each, and the metrics that came out. It does no I/O."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Final, NamedTuple

from refloat.common import limits
from refloat.common.model import Json, Model
from refloat.common.values import artifacts_in, brief, is_artifact, to_text
from refloat.expressions.python_values import is_pickle
from refloat.plan.identity import digest
from refloat.protocol.attempt_names import content_digests_in
from refloat.protocol.events import Dependency, RunSubmitted
from refloat.protocol.node_ids import ancestors
from refloat.runs.code import Code, CodeFile
from refloat.runs.models import Node, Run, RunSummary

MOST_RUNS: Final = 10
_ROWS: Final = 200
MOST_DIFFS: Final = 20
DIFF_BYTES: Final = 100 * limits.KIB
_DIFF_LINES: Final = 2000
"""Larger files are only said to differ, because comparing takes the square of their length."""
_PIPELINE: Final = "(the pipeline)"
_DIGITS: Final = 12


class Difference(Model):
    """One thing in each of the runs. A value is null where a run lacks it."""

    name: str
    values: list[Json]
    differs: bool


class FileDiff(Model):
    run_id: str
    file: str
    diff: str
    """A unified diff, from the first run's file to this run's."""


class Comparison(Model):
    runs: list[RunSummary]
    metrics: list[Difference]
    params: list[Difference]
    code: list[Difference]
    """The commit and the stored version, and a digest for each file."""
    data: list[Difference]
    """A digest for each `path` parameter and each artifact, and the versions of other inputs."""
    environment: list[Difference]
    """A digest for each image, Python environment, secret and so on that the tasks ran with."""
    labels: list[Difference]
    diffs: list[FileDiff]
    notes: list[str]
    """What is left out, and why."""


@dataclass
class Compared:
    """What is read of each run."""

    run: Run
    submission: RunSubmitted
    code: Code
    previous: dict[str, Json]
    nodes: Sequence[Node]
    skipped: set[str]
    dependencies: dict[str, list[Dependency]]
    """By node, those of its last attempt."""


class FilePair(NamedTuple):
    """A file that differs between the first run and another. It is None in a run that lacks it."""

    name: str
    other: Compared
    old: CodeFile | None
    new: CodeFile | None


def compare(runs: list[Compared], notes: list[str]) -> Comparison:
    def section(name: str, values_of: Callable[[Compared], Mapping[str, Json]]) -> list[Difference]:
        rows = _rows([values_of(each) for each in runs])
        if len(rows) > _ROWS:
            notes.append(f"only {_ROWS} of the {len(rows):,} rows about {name} are listed")
            rows.sort(key=lambda row: not row.differs)
        return rows[:_ROWS]

    compared = Comparison(
        runs=[RunSummary(**dict(each.run)) for each in runs],
        metrics=section("metrics", _metrics),
        params=section("parameters", lambda each: _params(each.run)),
        code=section("code", lambda each: _code(each.run, each.code)),
        data=section("data", _data),
        environment=section("the environment", _environment),
        labels=section("labels", lambda each: each.run.labels),
        diffs=_diffs(runs, notes),
        notes=notes,
    )
    _discount_skipped([*compared.data, *compared.environment], runs)
    return compared


def _rows(columns: list[Mapping[str, Json]]) -> list[Difference]:
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        values = [column.get(name) for column in columns]
        # They are compared as text, because in Python true is equal to 1.
        differs = len({json.dumps(each, sort_keys=True) for each in values}) > 1
        shown = list(map(brief, values))
        if differs and any(
            short != whole and isinstance(short, str)
            for short, whole in zip(shown, values, strict=True)
        ):
            # They may differ only in what has been cut.
            shown = [
                None if v is None else f"({digest(v)[:_DIGITS]}) {to_text(brief(v))}"
                for v in values
            ]
        rows.append(Difference(name=name, values=shown, differs=differs))
    return rows


def _metrics(each: Compared) -> dict[str, Json]:
    return {name: "NaN" if value is None else value for name, value in each.run.metrics.items()}


def _params(run: Run) -> dict[str, Json]:
    """A path is shown as it was given. What it held is in the section about data."""

    def as_given(value: Json) -> Json:
        is_path = is_artifact(value) and not is_pickle(value)
        return (value.get("source") or value["uri"]) if is_path else value

    return {name: as_given(value) for name, value in run.params.items()}


def _code(run: Run, code: Code) -> dict[str, Json]:
    found: dict[str, Json] = {"(the version)": run.pipeline} if run.pipeline else {}
    if run.git:
        found["(the commit)"] = run.git.commit[:_DIGITS] + " with changes" * (not run.git.clean)
    return found | {name: file.digest[:_DIGITS] for name, file in _files(code).items()}


def _files(code: Code) -> dict[str, CodeFile]:
    """The pipelines of two runs are compared with each other, whatever their files were called."""
    main = {} if code.is_traced else {_PIPELINE: code.files[code.main]}
    return main | {name: file for name, file in code.files.items() if name != code.main}


def _data(each: Compared) -> dict[str, Json]:
    values = {f"params.{name}": value for name, value in each.run.params.items()}
    values |= {f"{node.id}.{n}": value for node in each.nodes for n, value in node.outputs.items()}
    found = {name: short for name, value in values.items() if (short := _digest_of(value))}
    found |= {f"previous.{n}": run["run_id"] for n, run in each.previous.items() if run}
    return found | _by_name(d for d in _dependencies(each) if d.kind == "input")


def _digest_of(value: Json) -> str:
    uris = " ".join(each["uri"] or "" for each in artifacts_in(value))
    digests = content_digests_in(uris)
    return (digests[0] if len(digests) == 1 else digest(digests))[:_DIGITS] if digests else ""


def _environment(each: Compared) -> dict[str, Json]:
    found = _by_name(d for d in _dependencies(each) if d.kind != "input")
    return {"back end": each.run.backend, **found}


def _discount_skipped(rows: list[Difference], runs: list[Compared]) -> None:
    """What a task ran with in one run is no difference to another run that has skipped it."""
    known = {_name_of(dependency) for each in runs for dependency in _dependencies(each)}
    differing: set[str] = set()
    for pair in combinations(runs, 2):
        skipped = pair[0].skipped | pair[1].skipped
        one, other = (_by_name(_dependencies(each, skipped)) for each in pair)
        differing |= {name for name, _ in one.items() ^ other.items()}
    for row in rows:
        # Two branches may each have read it, in different versions.
        versions = [set(each.split(", ")) for each in row.values if each and row.name in known]
        conflict = any(a - b and b - a for a, b in combinations(versions, 2))
        row.differs &= conflict or row.name in differing or row.name not in known


def _dependencies(each: Compared, skipped: Set[str] = frozenset()) -> Iterator[Dependency]:
    for node_id, found in each.dependencies.items():
        if skipped.isdisjoint([node_id, *ancestors(node_id)]):
            yield from found


def _name_of(each: Dependency) -> str:
    return each.name if each.kind == "input" else f"{each.kind} {each.name}".strip()


def _by_name(dependencies: Iterable[Dependency]) -> dict[str, str]:
    """One name has several digests if the thing changed while the run went on."""
    digests: dict[str, set[str]] = {}
    for each in dependencies:
        short = _shortened(each.digest) if each.digest else "unknown"
        digests.setdefault(_name_of(each), set()).add(short)
    return {name: ", ".join(sorted(found)) for name, found in digests.items()}


def _shortened(version: str) -> str:
    """Only a hash may be cut. A bucket's versions, for example, may all begin alike."""
    if len(version := version.removeprefix("sha256:")) <= _DIGITS:
        return version
    return (version if re.fullmatch("[0-9a-f]{32,}", version) else digest(version))[:_DIGITS]


def changed_files(runs: list[Compared]) -> Iterator[FilePair]:
    first = _files(runs[0].code)
    for other in runs[1:]:
        files = _files(other.code)
        for name in dict.fromkeys([*first, *files]):
            old, new = first.get(name), files.get(name)
            if (old and old.digest) != (new and new.digest):
                yield FilePair(name, other, old, new)


def _diffs(runs: list[Compared], notes: list[str]) -> list[FileDiff]:
    diffs: list[FileDiff] = []
    left_out, same_text = dict[str, None](), dict[str, None]()
    for name, other, *pair in changed_files(runs):
        old, new = map(_lines, pair) if len(diffs) < MOST_DIFFS else (None, None)
        if old is None or new is None:
            left_out[name] = None
        elif text := "\n".join(list(difflib.unified_diff(old, new, lineterm=""))[2:]):
            diffs.append(FileDiff(run_id=other.run.run_id, file=name, diff=text))
        elif all(pair):
            same_text[name] = None
    if same_text:
        notes.append(f"only line endings or a byte order mark differ in {_some(same_text)}")
    if left_out:
        names = _some(left_out)
        notes.append(f"there is no diff of {names}. `refloat get RUN --files DIR` gives all files")
    return diffs


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:5]) + ", …" * (len(names) > 5)


def _lines(file: CodeFile | None) -> list[str] | None:
    """None for a file that is not at hand, is too long or is not text."""
    if file is None:
        return []
    with suppress(UnicodeDecodeError):
        if file.data is not None and len(file.data) <= DIFF_BYTES:
            lines = file.data.decode("utf-8-sig").splitlines()
            return lines if len(lines) <= _DIFF_LINES else None
    return None

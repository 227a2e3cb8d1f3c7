"""Formats comparisons, lineage, and a run's metrics and labels, for people."""

from collections.abc import Iterator
from typing import Final

from rich.table import Table
from rich.text import Text

from refloat.common.model import Json
from refloat.common.values import is_artifact, shown
from refloat.display.reports import short_value
from refloat.display.text import elapsed, new_table, one_line, plain, state
from refloat.protocol.attempt_names import content_digests_in
from refloat.protocol.events import Git
from refloat.runs.comparisons import Comparison, Difference
from refloat.runs.lineage import Lineage, Maker, Source
from refloat.runs.models import RunSummary

_SECTIONS: Final = {
    "params": "Parameters",
    "code": "Code",
    "data": "Data",
    "environment": "Environment",
    "labels": "Labels",
}
_DIFF_STYLES: Final = {"+": "green", "-": "red", "@": "cyan"}


def facts(run: RunSummary) -> Iterator[Text]:
    """What a run has besides its outputs, which are not repeated among the metrics."""
    metrics = {name: value for name, value in run.metrics.items() if "." in name}
    if metrics:
        listed = (f"{n}={'NaN' if v is None else short_value(v)}" for n, v in metrics.items())
        yield plain(f"Metrics: {one_line(', '.join(listed), 500)}")
    if run.labels:
        yield plain(f"Labels: {', '.join(f'{name}={value}' for name, value in run.labels.items())}")
    if run.git:
        yield plain(f"From {_commit(run.git)}")


def comparison_table(compared: Comparison) -> Table:
    """All the metrics, and of the rest what differs."""
    runs = compared.runs
    table = new_table("", *(run.run_id for run in runs))
    table.add_row("state", *(state(run.state) for run in runs))
    table.add_row("time", *(elapsed(run.started_at, run.finished_at) for run in runs))
    table.add_row(plain("Metrics" if compared.metrics else "Metrics: none", "bold"))
    for row in compared.metrics:
        table.add_row(
            plain(f"  {row.name}"), *(plain(_with_change(row, n)) for n in range(len(runs)))
        )
    for field, title in _SECTIONS.items():
        rows: list[Difference] = getattr(compared, field)
        different = [row for row in rows if row.differs]
        if rows:
            table.add_row(plain(title if different else f"{title}: the same", "bold"))
        for row in different:
            table.add_row(plain(f"  {row.name}"), *map(plain, _told_apart(row.values)))
    return table


def _told_apart(values: list[Json]) -> list[str]:
    """Short texts, unless two values that differ would then look the same."""
    whole = ["-" if each is None else shown(each) for each in values]
    short = ["-" if each is None else short_value(each) for each in values]
    return short if len(set(short)) == len(set(whole)) else [one_line(e, 600) for e in whole]


def diffs(compared: Comparison) -> Iterator[Text]:
    for each in compared.diffs:
        yield plain(f"\n{each.file}, from {compared.runs[0].run_id} to {each.run_id}:", "bold")
        yield from (plain(line, _DIFF_STYLES.get(line[:1], "")) for line in each.diff.split("\n"))


def lineage(found: Lineage) -> Iterator[Text]:
    what = f"{found.node_id}.{found.output}" if found.node_id else found.output
    yield plain(f"{what} of run {found.run_id}", "bold") + plain(f" = {_value(found.value)}")
    yield from _sources("from", found.sources, found.run_id)
    for maker in found.makers:
        yield from _maker(maker)
    for run in (each for each in found.runs if each.trigger):
        assert run.trigger is not None
        cause = f"{run.trigger.kind} {run.trigger.source}".strip()
        yield plain(f"\nRun {run.run_id} was triggered by {cause}.")
    code = {
        (each.run_id, each.epoch) for each in found.makers if each.code and not each.cached_from
    }
    epochs = {run.run_id: run.epoch for run in found.runs}
    for number, (run_id, epoch) in enumerate(sorted(code)):
        which = "" if epoch == epochs.get(run_id) else f" --epoch {epoch}"
        lead = "" if number else "\nTo get the code back:\n"
        yield plain(f"{lead}  refloat get {run_id}{which} --files DIR")


def _maker(maker: Maker) -> Iterator[Text]:
    when = f"{maker.finished_at.astimezone():%Y-%m-%d %H:%M}"
    attempt = f", attempt {maker.attempt}" if maker.attempt > 1 else ""
    yield plain(f"\n{maker.node_id} of run {maker.run_id}", "bold") + plain(f"{attempt}, {when}")
    if maker.cached_from:
        yield from _sources("cached from", [maker.cached_from], "")
    if maker.approved_by:
        yield _row("approved by", maker.approved_by)
    if maker.code:
        yield _row("code", one_line(maker.code, 200))
    commit = _commit(maker.git) if maker.git else None
    if origin := ", ".join(filter(None, [maker.pipeline, commit])):
        yield _row("version", origin)
    for each in maker.ran_with:
        digest = (each.digest or "unknown").removeprefix("sha256:")[:12]
        yield _row("ran with", f"{each.kind} {each.name} ({digest})")
    for given in maker.inputs:
        yield _row("input", f"{given.name} = {_value(given.value)}")
        yield from _sources("  from", given.sources, maker.run_id)
    yield from _sources("after", maker.after, maker.run_id)


def _sources(label: str, sources: list[Source], run_id: str) -> Iterator[Text]:
    def described(source: Source) -> str:
        what = ".".join(filter(None, [source.node_id, source.output]))
        what = f"the parameter {source.parameter}" if source.parameter else what
        if not what:
            return f"run {source.run_id}"
        return what if source.run_id == run_id else f"{what} of run {source.run_id}"

    if sources:
        yield _row(label, ", ".join(map(described, sources)))


def _value(value: Json) -> str:
    if not is_artifact(value):
        return short_value(value)
    digests = content_digests_in(uri := value["uri"] or "")
    kind = value["metadata"].get("python") or value.get("source") or uri.rpartition("/")[2]
    return f"{kind} ({digests[0][:12]})" if digests else uri or short_value(value)


def _commit(git: Git) -> str:
    return f"commit {git.commit[:12]}" + ", with uncommitted changes" * (not git.clean)


def _with_change(row: Difference, position: int) -> str:
    first, value = row.values[0], row.values[position]
    if value is None:
        return "-"
    is_changed = isinstance(first, float) and isinstance(value, float) and value != first
    return short_value(value) + (f" ({value - first:+.3g})" if is_changed else "")


def _row(label: str, text: str) -> Text:
    return plain(f"  {label:<13}", "dim") + plain(text)

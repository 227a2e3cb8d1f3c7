"""Filters and sorts the list of runs. It does no I/O."""

import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from operator import itemgetter

from pydantic_core import from_json

from refloat.common.errors import Refused
from refloat.common.model import Json, utc_now
from refloat.common.problems import quote, suggest
from refloat.common.teams import DEFAULT_PROJECT
from refloat.common.values import is_artifact, to_text
from refloat.runs.models import ListedRun
from refloat.runs.views import RunPage, RunQuery


class Row:
    """An entry of the index, with the fields by which runs are found.

    A service holds one for each run. A `ListedRun` takes three times the memory, so only those of
    a page are made.
    """

    __slots__ = (
        "approvals", "backend", "data", "finished_at", "labelled_at", "labels", "metrics", "name",
        "params", "pipeline", "pipeline_name", "position", "project", "run_id", "started_at",
        "state", "stored_as", "submitted_by",
    )  # fmt: skip

    def __init__(self, position: int, data: bytes) -> None:
        fields = from_json(data)
        self.position, self.data = position, data
        self.run_id: str = fields["run_id"]
        self.project = sys.intern(fields.get("project", DEFAULT_PROJECT))
        self.submitted_by = sys.intern(fields.get("submitted_by", ""))
        self.name, self.state = sys.intern(fields["name"]), sys.intern(fields["state"])
        self.backend = sys.intern(fields["backend"])
        self.pipeline = sys.intern(fields.get("pipeline") or "")
        stored = self.pipeline or fields.get("revised_from") or ""
        self.stored_as = sys.intern(stored.partition("@")[0])
        self.pipeline_name = self.stored_as or self.name
        self.approvals: int = fields.get("approvals", 0)
        self.labels: dict[str, str] = fields.get("labels", {})
        self.params: dict[str, Json] = fields.get("params", {})
        self.metrics: dict[str, float | None] = fields.get("metrics", {})
        self.started_at = datetime.fromisoformat(fields["started_at"])
        self.finished_at = _time(fields["finished_at"])
        self.labelled_at = _time(fields.get("labelled_at"))

    @property
    def past_labels(self) -> list[tuple[datetime, dict[str, str]]]:
        return self.run.past_labels if b'"past_labels":[[' in self.data else []

    @property
    def wins(self) -> list[tuple[datetime, dict[str, str]]]:
        return self.run.wins if b'"wins":[[' in self.data else []

    @property
    def run(self) -> ListedRun:
        return ListedRun.model_validate_json(self.data)


def filter_for(query: RunQuery) -> Callable[[Row], bool]:
    # A function reads its own variables several times faster than a model's fields.
    state, name, pipeline, by = query.state, query.name, query.pipeline, query.by
    since, until, waiting, words = query.since, query.until, query.waiting, _plain(query.search)
    labels = [each.partition("=") for each in query.label]

    def fits(run: Row) -> bool:
        if (state and run.state != state) or (name and run.pipeline_name != name):
            return False
        if pipeline and pipeline not in (run.pipeline, run.stored_as):
            return False
        if (by and run.submitted_by != by) or (waiting and not run.approvals):
            return False
        if (since and run.started_at < since) or (until and run.started_at >= until):
            return False
        for label, equals, value in labels:
            if label not in run.labels or (equals and run.labels[label] != value):
                return False
        return not words or words in _plain(
            f"{run.run_id} {run.name} {run.pipeline or run.stored_as}"
        )

    return fits


def page_of(rows: list[Row], query: RunQuery) -> RunPage:
    """A page of all of a project's `rows`, of which the one that changed last comes first.

    A cursor is a position in the index, or with `sort` a number of runs to skip.
    """
    found = list(filter(filter_for(query), rows))
    if query.sort:
        rest = _sorted(found, query.sort)[query.cursor or 0 :]
    else:
        rest = [row for row in found if row.position < query.cursor] if query.cursor else found
    shown, following = rest[: query.limit], None
    if len(rest) > query.limit:
        following = (query.cursor or 0) + query.limit if query.sort else shown[-1].position
    return RunPage(runs=[row.run for row in shown], next=following, stored=None, total=len(found))


def check_column(runs: Iterable[ListedRun], sort: str) -> None:
    """Raise Refused if the runs are sorted by something that none of them has."""
    group, _, name = sort.removeprefix("-").partition(".")
    known = [each for run in runs for each in getattr(run, group)] if name else [name]
    if name not in known:
        fix = suggest(name, dict.fromkeys(known), group)
        raise Refused("invalid", f"sort: none of these runs has {quote(name)} in {group}. {fix}")


def _sorted(rows: list[Row], sort: str) -> list[Row]:
    """Numbers come before text, and the runs that lack the column last, in either direction."""
    group, _, name = sort.removeprefix("-").partition(".")
    numbers: list[tuple[Json, Row]] = []
    texts: list[tuple[Json, Row]] = []
    missing, now = list[Row](), utc_now()
    for row in rows:
        if name:
            value = getattr(row, group).get(name)
        else:
            value = (
                row.started_at if group == "started" else (row.finished_at or now) - row.started_at
            )
        if value is None:
            missing.append(row)
        elif isinstance(value, str | bool | list | dict):
            texts.append((_as_text(value), row))
        else:
            numbers.append((value, row))
    for pairs in (numbers, texts):
        pairs.sort(key=itemgetter(0), reverse=sort.startswith("-"))
    return [*(row for _, row in numbers), *(row for _, row in texts), *missing]


def _as_text(value: Json) -> str:
    return to_text(value.get("source") or value["uri"] if is_artifact(value) else value)


def _plain(text: str) -> str:
    """Text as a search compares it: in lower case, and with hyphens for spaces.

    The display name that kfp.Client gives a run is in the run's id, with hyphens for its spaces.
    """
    return text.lower().replace(" ", "-")


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None

"""Finds the earlier runs that a pipeline's `previous` asks for. Only services use it."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Final

from refloat.bus.connection import Bus
from refloat.client.bus_reader import BusReader
from refloat.client.past import Past
from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import Problem
from refloat.plan.model import Plan
from refloat.plan.previous import Previous, champions
from refloat.protocol.events import NodeFinished
from refloat.protocol.internal import CompileRequest
from refloat.runs.listing import Row
from refloat.runs.models import ListedRun, RunSummary
from refloat.runs.summaries import summarise

_CHECKED: Final = 20
"""How many journals a look-up reads. Only the check before a run publishes must miss none."""


class PreviousRuns:
    """Each method may raise Unreachable."""

    def __init__(self, bus: Bus) -> None:
        self._reader = BusReader(bus)

    async def fill(self, plan: Plan, request: CompileRequest) -> list[Problem]:
        """Give each of the plan's `previous` the run that it asks for.

        A resume keeps what the request says was found before, unless it asks for something else.
        """
        submission, runs = request.submission, None
        reader = self._reader.within(submission.chosen_project, is_confined=True)
        name = (submission.pipeline or request.stored_as).partition("@")[0] or plan.name
        for key, wanted in plan.previous.items():
            # Python steps number theirs, so an edit may have given one another's name.
            if same := [each for each in request.previous.values() if each.labels == wanted.labels]:
                wanted.found, wanted.found_since = same[0].found, same[0].found_since
                continue
            try:
                runs = runs or await _other_runs(reader, name, submission.run_id, _CHECKED)
                wanted.found, wanted.found_since = await _latest(reader, runs, wanted)
            except Refused as error:
                return [Problem(path=f"previous.{key}", message=error.message)]
        return []

    async def why_outdated(self, run: RunSummary, previous: dict[str, Previous]) -> str:
        """Say which run has become a champion since this one looked, or return "" if none has."""
        reader = self._reader.within(run.project, is_confined=True)
        runs = await _other_runs(reader, run.pipeline_name, run.run_id, None)
        for wanted in champions(previous):
            try:
                found, since = await _latest(reader, runs, wanted)
            except Refused as error:
                return error.message
            if since and (wanted.found_since is None or since > wanted.found_since):
                labels = ", ".join(f"{name}={value}" for name, value in wanted.labels.items())
                return f"run {found['run_id']} has got {labels} since this run found its champion"
            if doubt := await _doubt(reader, runs, since):
                return doubt
        return ""

    async def is_champion(self, run: ListedRun) -> bool:
        """Whether a run that once became a champion still is one."""
        if not run.wins:
            return False
        rows = await self._reader.within(run.project).every_row()
        rivals = [row for row in rows if row.pipeline_name == run.pipeline_name]
        for _, labels in run.wins:
            wanted = Previous(labels=labels, by_labels_alone=True)
            if [run_id for _, run_id in _candidates(rivals, wanted)[:1]] == [run.run_id]:
                return True
        return False


async def _other_runs(
    reader: BusReader, name: str, own_id: str, checked: int | None
) -> list[Row | ListedRun]:
    """The index is written just after the journal, so it may lack the end of a run."""
    rows = {row.run_id: row for row in await reader.every_row() if row.pipeline_name == name}
    rows.pop(own_id, None)
    ended: dict[str, Row | ListedRun] = {}
    for row in [row for row in rows.values() if not row.finished_at][:checked]:
        with suppress(Refused):
            if (await reader.summary(row.run_id)).finished:
                run = ListedRun(run_id=row.run_id)
                for event in await reader.events_of(row.run_id, None):
                    summarise(run, event)
                ended[row.run_id] = run
    return [ended.get(run_id, row) for run_id, row in rows.items()]


async def _doubt(reader: BusReader, runs: list[Row | ListedRun], since: datetime | None) -> str:
    """Name a run that may have published after `since`, and was ended before it had its labels."""
    for row in runs:
        if row.state == "succeeded" or (since and row.finished_at and row.finished_at < since):
            continue
        run = row.run if isinstance(row, Row) else row
        has_crashed = run.cause and run.cause.rule == "scheduler-fault"
        if not (run.state == "cancelled" or has_crashed or (run.epoch > 1 and not run.finished)):
            continue
        with suppress(Refused):
            if node_id := await _unlabelled_decision(await Past.of(reader, run.run_id)):
                return (
                    f"run {run.run_id} was ended at once after {node_id} had succeeded, so it may"
                    " be the champion. First finish it with a retry, or delete it"
                )
    return ""


async def _unlabelled_decision(past: Past) -> str | None:
    labelled = max((end.seq for end in past.endings if end.has_evaluated), default=0)
    nodes = past.plan.graphs[past.plan.entry].nodes if past.plans else {}
    for name in (name for name, spec in nodes.items() if spec.challenges):
        ends = await past.every(NodeFinished, name)
        if any(end.state == "succeeded" and end.seq > labelled and not end.kept for end in ends):
            return name
    return None


async def _latest(
    reader: BusReader, runs: Iterable[Row | ListedRun], wanted: Previous
) -> tuple[Json, datetime | None]:
    """The `run_id` and the `outputs` of the latest such run, and since when it has been one."""
    labels = wanted.labels if wanted.by_labels_alone else {}
    for since, run_id in _candidates(runs, wanted):
        try:
            return {"run_id": run_id, "outputs": await reader.last_outputs(run_id, labels)}, since
        except Refused as error:
            # To pass over a run that is only damaged would let a worse model beat the champion.
            if error.code != "not_found":
                raise
    return None, None


def _candidates(runs: Iterable[Row | ListedRun], wanted: Previous) -> list[tuple[datetime, str]]:
    """The ids of the runs that fit, starting with the latest."""
    found = ((since, run.run_id) for run in runs if (since := _counts_since(run, wanted)))
    return sorted(found, reverse=True)


def _counts_since(run: Row | ListedRun, wanted: Previous) -> datetime | None:
    """A retry that publishes nothing new does not make an old run the latest to have published."""
    won = [at for at, had in run.wins if wanted.labels.items() <= had.items()]
    if won and wanted.by_labels_alone:
        return max(won)
    if not wanted.labels.items() <= run.labels.items():
        # A model that was published stays so, even if a retry of its run then publishes nothing.
        past = run.past_labels if wanted.by_labels_alone else []
        return max((at for at, had in past if wanted.labels.items() <= had.items()), default=None)
    if wanted.by_labels_alone:
        # Without that time, whoever submitted the run has given it the labels.
        return run.labelled_at or (run.finished_at if run.state == "succeeded" else None)
    return run.finished_at if run.state == "succeeded" else None

"""Reads what runs/comparisons.py needs of each run."""

import asyncio
from collections.abc import Sequence
from typing import Final

from refloat.client.past import EventReader, Past
from refloat.common.errors import Refused
from refloat.plan.previous import found_runs
from refloat.protocol.events import AttemptEnded
from refloat.runs import comparisons
from refloat.runs.comparisons import MOST_RUNS, Compared, Comparison
from refloat.runs.views import NodeQuery

_NODES: Final = 200


async def compare(reader: EventReader, run_ids: Sequence[str]) -> Comparison:
    if not 2 <= len(set(run_ids)) == len(run_ids) <= MOST_RUNS:
        raise Refused("invalid", f"name 2 to {MOST_RUNS} different runs.")
    notes: list[str] = []
    runs = [await _read(reader, run_id, notes) for run_id in run_ids]
    return await asyncio.to_thread(comparisons.compare, runs, notes)


async def _read(reader: EventReader, run_id: str, notes: list[str]) -> Compared:
    run, past = await reader.overview(run_id), await Past.of(reader, run_id)
    page = await reader.nodes(run_id, NodeQuery(deep=True, limit=_NODES))
    if page.total > _NODES:
        notes.append(
            f"of run {run_id}, only the first {_NODES} tasks count for data and environment"
        )
    if not run.finished:
        notes.append(f"run {run_id} has not ended, so it has no metrics yet")
    elif run.epoch > 1 and len(past.submissions) > 1:
        notes.append(f"run {run_id} was retried with changes, and is shown as it was last")
    events = await reader.events_of(run_id, [node.id for node in page.nodes])
    ended = {each.node_id: each for each in events if isinstance(each, AttemptEnded)}
    return Compared(
        run=run,
        submission=past.submissions[-1],
        previous=found_runs(past.plan.previous) if past.plans else {},
        nodes=page.nodes,
        dependencies=[each for end in ended.values() for each in end.dependencies],
    )

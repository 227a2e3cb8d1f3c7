"""Reads what runs/comparisons.py needs of each run."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import Final

from refloat.client.code_download import StoredFiles
from refloat.client.past import EventReader, Past
from refloat.client.transport import Transport
from refloat.common.errors import Refused, Unreachable
from refloat.plan.previous import found_runs
from refloat.protocol.events import AttemptEnded
from refloat.runs import comparisons
from refloat.runs.code import code_of
from refloat.runs.comparisons import (
    DIFF_BYTES,
    MOST_DIFFS,
    MOST_RUNS,
    Compared,
    Comparison,
    FilePair,
)
from refloat.runs.views import NodeQuery

_NODES: Final = 200
_PATIENCE: Final = 10
"""For how many seconds files are fetched. All else about the runs is of use without them."""


async def compare(transport: Transport, reader: EventReader, run_ids: Sequence[str]) -> Comparison:
    if not 2 <= len(set(run_ids)) == len(run_ids) <= MOST_RUNS:
        raise Refused("invalid", f"name 2 to {MOST_RUNS} different runs.")
    notes: list[str] = []
    runs = [await _read(reader, run_id, notes) for run_id in run_ids]
    try:
        async with asyncio.timeout(_PATIENCE):
            await _fetch_changed_files(transport, runs)
    except (Refused, Unreachable, TimeoutError) as error:
        notes.append(f"some files could not be read: {str(error) or 'the store is too slow'}")
    return await asyncio.to_thread(comparisons.compare, runs, notes)


async def _fetch_changed_files(transport: Transport, runs: list[Compared]) -> None:
    """A submission holds only a codebase's modules. Its other files are in the store."""
    stored = {each.run.run_id: StoredFiles(transport, each.run, each.submission) for each in runs}
    pairs = (each for each in comparisons.changed_files(runs) if _needs_fetching(each))
    for pair in islice(pairs, MOST_DIFFS):
        for compared, file in (runs[0], pair.old), (pair.other, pair.new):
            if file and file.data is None:
                member, content = await stored[compared.run.run_id].entry(file)
                if (member.size or 0) <= DIFF_BYTES:
                    file.data = b"".join([chunk async for chunk in content()])


def _needs_fetching(pair: FilePair) -> bool:
    return any(file and file.data is None for file in (pair.old, pair.new))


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
    query = NodeQuery(deep=True, attempted=False, state="skipped", limit=_NODES)
    skipped = {node.id for node in (await reader.nodes(run_id, query)).nodes}
    events = await reader.events_of(run_id, [node.id for node in page.nodes])
    ended = {each.node_id: each for each in events if isinstance(each, AttemptEnded)}
    return Compared(
        run=run,
        submission=past.submissions[-1],
        code=await asyncio.to_thread(code_of, past.submissions[-1]),
        previous=found_runs(past.plan.previous) if past.plans else {},
        nodes=page.nodes,
        skipped=skipped,
        dependencies={node_id: end.dependencies for node_id, end in ended.items()},
    )

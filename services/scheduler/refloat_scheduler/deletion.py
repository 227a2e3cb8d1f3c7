"""Removes a deleted run from the bus, and deletes runs that are older than REFLOAT_RETENTION.

A delete is committed to the journal before anything is removed, and the journal is purged last. So
after a crash the journal still says that the run is deleted, and the removal is repeated.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from datetime import timedelta
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.journal import Journal
from refloat.bus.run_index import RunIndex
from refloat.bus.snapshots import Snapshots
from refloat.client.previous_runs import PreviousRuns
from refloat.common.errors import Unreachable
from refloat.common.model import utc_now
from refloat.protocol import internal
from refloat.protocol.events import RunDeleteRequested
from refloat.runs.models import RunSummary
from refloat_scheduler.run_timer import remove_timer

_CLAIMS_KEPT: Final = timedelta(hours=1)
"""How long a deleted run's claims stay. A scheduler that was paused may still publish one of the
run's attempts, and only the claim keeps that from starting again.
"""
_DELETES_PER_PASS: Final = 200


async def purge(bus: Bus, run: RunSummary, *, has_journal: bool = True) -> None:
    """Remove everything of a run but its journal."""
    await remove_from_bus(bus, run, has_journal=has_journal)
    await request_cleanup(bus, run)


async def request_cleanup(bus: Bus, run: RunSummary) -> None:
    """Ask an executor to remove the run's files, and set the timer for removing its claims."""
    topology, about = bus.topology, run.model_dump(include={"run_id", "run_uid"})
    cleanup = internal.Deletion(**about, project=run.project)
    await bus.send(topology.cleanups(run.backend).subject, cleanup, f"{run.run_uid}.cleanup")
    timer = internal.Timer(
        run_id=run.run_id,
        not_before=utc_now() + _CLAIMS_KEPT,
        event=internal.ClaimsExpired(**about),
    )
    await bus.send(topology.timer(f"{run.run_uid}.claims"), timer)


async def remove_from_bus(bus: Bus, run: RunSummary, *, has_journal: bool = True) -> None:
    """This only purges, so it needs no room on the server."""
    topology = bus.topology
    await remove_timer(bus, run.run_uid)
    notes, note = topology.notes_bucket, topology.note(run.project, f"run.{run.run_uid}")
    await bus.js.purge_stream(f"KV_{notes}", subject=f"$KV.{notes}.{note}")
    await Snapshots(bus, run.run_id, run.run_uid).purge()
    # The rest goes by the run's id, which may be a new run's by the time a paused scheduler gets
    # here. So only what was stored before this run's journal was last seen is purged.
    attempts = topology.work_stream, topology.attempts(run.backend, run.run_id).subject
    subjects, index = [attempts, *await bus.blobs.subjects_of(run.run_id)], RunIndex(bus)
    ends = {
        stream: await bus.last_position(stream) for stream in {stream for stream, _ in subjects}
    }
    index_end = await index.end()
    if await Journal(bus, run.run_id).run_uid() == (run.run_uid if has_journal else None):
        for stream, subject in subjects:
            await bus.js.purge_stream(stream, ends[stream] + 1, subject)
        await index.remove(run.run_id, index_end)


async def enforce_retention(
    bus: Bus, retention: float, is_mine: Callable[[str], bool], previous_runs: PreviousRuns
) -> None:
    """Keep asking for the deletion of this replica's runs that ended over `retention` seconds ago.

    The run index is ordered by last change, so a pass can stop at the first run that ended too
    recently. Each request names the run's epoch, so a run that is resumed meanwhile is not deleted.
    A champion stays until it has been replaced, or else a worse model would be published next.
    """
    while True:
        limit, asked = utc_now() - timedelta(seconds=retention), 0
        with suppress(*BUS_ERRORS, Unreachable):
            async with aclosing(RunIndex(bus).oldest()) as runs:
                async for run in runs:
                    if asked >= _DELETES_PER_PASS or (run.finished_at and run.finished_at > limit):
                        break
                    is_due = run.finished_at and is_mine(run.run_id)
                    if is_due and not await previous_runs.is_champion(run):
                        about = run.model_dump(include={"run_id", "run_uid"})
                        await bus.report(RunDeleteRequested(**about, if_epoch=run.epoch))
                        asked += 1
        await asyncio.sleep(5 if asked >= _DELETES_PER_PASS else min(max(retention / 2, 0.5), 60))

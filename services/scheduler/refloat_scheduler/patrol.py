"""Looks over the whole bus for what no single run's inputs would bring to light.

A partition has its own quiet runs reconciled, but it knows only those that it has had inputs for.
The patrol finds the others in the run index. It does so soon after this scheduler has got a
partition or has reconnected, because that is when something may have been lost.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from contextlib import aclosing, suppress
from itertools import islice
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus, Malformed
from refloat.bus.peeking import subjects_of
from refloat.bus.queue_repair import recover_skipped_messages, rewind_consumers
from refloat.bus.snapshots import INTERVAL, Snapshots
from refloat.bus.storage_limit import fill_reserve, is_out_of_storage
from refloat.bus.topology import partition_of
from refloat.protocol.internal import ReconcileRequested
from refloat.runs.models import RunSummary
from refloat_scheduler.last_resort import read_end, request_cleanups, stop_attempts
from refloat_scheduler.outbox import Outbox

DELAY = 5.0
"""Seconds from a change to the patrol. A short command in embedded mode is over before that."""
_QUEUES_INTERVAL: Final = 30
_RUNS_INTERVAL: Final = 900
_UNHURRIED_AT_ONCE: Final = 20
_PASSES_A_ROUND: Final = 96
"""While nothing happens to the bus, a run that waits for approval is reconciled once a day."""
_RECENT_RUNS: Final = 2000
"""A stream loses its end, so only the runs that ended last are compared with their journals."""


class Patrol:
    def __init__(self, bus: Bus, outbox: Outbox, partitions: Callable[[], Collection[int]]) -> None:
        self._bus, self._outbox, self._partitions = bus, outbox, partitions
        self._unhurried: dict[str, None] = {}
        """The runs that wait for approval, and are yet to be reconciled. There may be very many."""
        self._passes = 0

    async def run(self) -> None:
        with suppress(*BUS_ERRORS):
            await fill_reserve(self._bus)
        seen: tuple[int, set[int]] | None = None
        queues_at = runs_at = -math.inf
        while True:
            await asyncio.sleep(DELAY)
            now, present = time.monotonic(), (self._bus.reconnects, set(self._partitions()))
            try:
                await request_cleanups(self._bus, self._outbox)
                if present != seen or now - queues_at > _QUEUES_INTERVAL:
                    await self._check_queues()
                    queues_at = now
                if present != seen or now - runs_at > _RUNS_INTERVAL:
                    await self._check_runs(is_routine=present == seen)
                    runs_at = now
                if 0 in present[1]:
                    await self._outbox.pools.sweep(self._is_under_way)
                for run_id in list(islice(self._unhurried, _UNHURRIED_AT_ONCE)):
                    await self._bus.report(ReconcileRequested(run_id=run_id))
                    del self._unhurried[run_id]
                seen = present
            except BUS_ERRORS as error:
                # An outage is soon over, but a full server stays full until somebody acts.
                await asyncio.sleep(_QUEUES_INTERVAL if is_out_of_storage(error) else 0)

    async def _check_queues(self) -> None:
        bus, topology = self._bus, self._bus.topology
        if 0 in self._partitions():  # One scheduler does this for all.
            await rewind_consumers(bus, topology.work_queues)
            await recover_skipped_messages(bus, topology.work_queues)
            await fill_reserve(bus)
            async with bus.blobs.for_check():  # Its end removes the blobs that old checks left.
                pass
        for run_id in await self._runs_in(
            topology.work_stream, f"{topology.prefix}.work.attempts.>"
        ):
            with suppress(Malformed):  # Deleting such a run stops its attempts.
                if (end := await read_end(bus, run_id)) is None or end.has_ended:
                    await stop_attempts(bus, run_id)

    async def _is_under_way(self, run_id: str, run_uid: str) -> bool:
        end = await read_end(self._bus, run_id)
        return end is not None and not end.has_ended and end.last["run_uid"] == run_uid

    async def _check_runs(self, *, is_routine: bool) -> None:
        bus, number, may_snapshot = self._bus, 0, True
        self._passes += 1
        unlisted = await self._runs_in(bus.topology.journal_stream, ">")
        timers = await subjects_of(bus, bus.topology.timers.stream)
        async with aclosing(self._outbox.index.latest()) as rows:
            async for row in rows:
                number += 1
                unlisted.discard(row.run_id)
                if partition_of(row.run_id) not in self._partitions():
                    continue
                run = row.run
                if run.approvals:
                    if not is_routine or (hash(run.run_id) + self._passes) % _PASSES_A_ROUND == 0:
                        self._unhurried[run.run_id] = None
                elif (
                    not run.finished
                    or bus.topology.timer(run.run_uid) in timers
                    or (number <= _RECENT_RUNS and await self._differs(run))
                ):
                    await bus.report(ReconcileRequested(run_id=run.run_id))
                elif may_snapshot and run.seq >= INTERVAL and not await self._has_snapshot(run):
                    # One for each pass, because writing it takes as long as a replay.
                    may_snapshot = False
                    self._outbox.on_commit(run)
        for run_id in unlisted:
            await bus.report(ReconcileRequested(run_id=run_id))

    async def _differs(self, run: RunSummary) -> bool:
        try:
            end = await read_end(self._bus, run.run_id)
        except Malformed:
            return False
        if end is None:
            return True
        return not end.has_ended or (end.last["run_uid"], end.last["seq"]) != (run.run_uid, run.seq)

    async def _has_snapshot(self, run: RunSummary) -> bool:
        """A run that was stored before there were snapshots has none."""
        return await Snapshots(self._bus, run.run_id, run.run_uid).exists()

    async def _runs_in(self, stream: str, pattern: str) -> set[str]:
        """This scheduler's runs that have messages on these subjects, which end in a run's id."""
        ids = (each.rpartition(".")[2] for each in await subjects_of(self._bus, stream, pattern))
        mine = set(self._partitions())
        return {run_id for run_id in ids if partition_of(run_id) in mine}

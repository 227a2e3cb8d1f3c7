"""Keeps each project's ledger of pools in step with the journals, and tells runs of grants.

A run never takes or returns a pool. After a commit its writer states all the tickets that the
journal implies, so doing that twice, or after a crash, changes nothing. A grant is a report, and
the node starts only once its run has journalled that.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial

from refloat.bus.connection import Bus, Malformed
from refloat.bus.pool_ledger import PoolLedger
from refloat.bus.publisher import SequenceConflict
from refloat.common.model import utc_now
from refloat.config.operator_file import OperatorConfig
from refloat.protocol.pools import Ticket, hand_out, with_run
from refloat.runs.models import RunSummary
from refloat_scheduler.core.pools import answer_for


class PoolKeeper:
    def __init__(self, bus: Bus, config: Callable[[], OperatorConfig]) -> None:
        self._bus, self._config = bus, config
        self._ledger = cache(partial(PoolLedger, bus))
        self._turn = asyncio.Lock()
        """One scheduler's runs would otherwise fail each other's compare-and-swap."""

    async def state(
        self, run: RunSummary, wanted: list[Ticket], check: Callable[[], Awaitable[None]]
    ) -> None:
        """Make `wanted` the run's tickets.

        `check` must raise unless they are current. It is called after the ledger has been read, so
        a scheduler that was paused cannot undo what a newer commit has stated.
        """
        while True:
            async with self._turn:
                before, revision = await self._ledger(run.project).read()
                await check()
                if await self._store(
                    run.project, before, with_run(before, run.run_id, wanted), revision
                ):
                    return

    async def sweep(self, is_under_way: Callable[[str, str], Awaitable[bool]]) -> None:
        """Do what no commit brings about.

        That is to free the pools of runs that were ended by force or have lost their journals, to
        follow a change in the operator's file, and to repeat a grant that a crash kept from its
        run.
        """
        for project in self._config().projects:
            await self._sweep(project, is_under_way)

    async def _sweep(
        self, project: str, is_under_way: Callable[[str, str], Awaitable[bool]]
    ) -> None:
        async with self._turn:
            before, revision = await self._ledger(project).read()
            gone = set[str]()
            for run_id, uid in {(t.run_id, t.run_uid) for t in before if t.state != "waiting"}:
                with suppress(Malformed):  # Such a run keeps its pools until it is deleted.
                    gone.update([] if await is_under_way(run_id, uid) else [uid])
            kept = [each for each in before if each.run_uid not in gone]
            if await self._store(project, before, kept, revision):
                await self._report([each for each in kept if each.is_news])

    async def _store(
        self, project: str, before: list[Ticket], tickets: list[Ticket], revision: int
    ) -> bool:
        """Hand out what is free, and store that. Return False if another writer came first."""
        after = hand_out(tickets, self._config().of(project).pools)
        if after != before:
            try:
                await self._ledger(project).write(after, revision)
            except SequenceConflict:
                return False
            known = {each for each in before if each.is_news}
            await self._report([each for each in after if each.is_news and each not in known])
        return True

    async def _report(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            await self._bus.report(answer_for(ticket, utc_now()))

"""Notices runs that are held up, for the rules that have `stuck` among their states.

A run is stuck if nothing has happened to it for a rule's `stuck_after`, and it waits for something
that is not a person, a time or its own work: a service that is down, a slot, a pool, or the
cluster.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.cursor import Cursor
from refloat.bus.run_index import RunIndex
from refloat.client.reading import Explanation, Reader
from refloat.common.errors import RefloatError
from refloat.common.model import utc_now
from refloat.plan.triggers import NotifyRule
from refloat.protocol.pipelines import Notification
from refloat.protocol.projects import PROJECT
from refloat.runs.models import RunSummary
from refloat.runs.views import NodeQuery
from refloat_triggers.notifier import Notifier, receiver_of

_LONGEST_PAUSE: Final = 60
_QUIET_PAUSE: Final = 5


class StuckRuns:
    def __init__(
        self,
        bus: Bus,
        reader: Reader,
        notifier: Notifier,
        every_rule: Callable[[], list[NotifyRule]],
    ) -> None:
        self._bus, self._reader, self._notifier, self._every_rule = (
            bus,
            reader,
            notifier,
            every_rule,
        )
        self._watched: dict[str, RunSummary] = {}
        """The runs that are under way. One that waits for approval has been announced as that."""
        self._position, self._reconnects = 0, bus.reconnects

    async def run(self) -> None:
        while True:
            limits = [rule.stuck_after for rule in self._every_rule() if "stuck" in rule.states]
            await asyncio.sleep(min(min(limits) / 2, _LONGEST_PAUSE) if limits else _QUIET_PAUSE)
            with suppress(*BUS_ERRORS):
                if limits:
                    await self._catch_up()
                    for run in list(self._watched.values()):
                        with suppress(RefloatError):  # It was deleted just now.
                            await self._examine(run)

    async def _catch_up(self) -> None:
        start = self._position if self._reconnects == self._bus.reconnects else 0
        reconnects, newest, ended = self._bus.reconnects, start, list[RunSummary]()
        async with aclosing(RunIndex(self._bus).latest()) as latest:
            async for position, run in latest:
                if position <= start:
                    break
                newest = max(newest, position)
                ended += [run] if run.finished and run.run_id in self._watched else []
                self._watched.pop(run.run_id, None)
                if not (run.finished or run.approvals):
                    self._watched[run.run_id] = run
        self._position, self._reconnects = newest, reconnects
        for run in ended:
            await self._forget(run)

    async def _examine(self, run: RunSummary) -> None:
        if await RunIndex(self._bus).get(run.run_id) is None:
            await self._forget(self._watched.pop(run.run_id))
            return
        last = await Cursor(self._bus, run.run_id).end()
        quiet = (utc_now() - (last.time or utc_now())).total_seconds()
        rules = await self._notifier.rules_for(run.pipeline, "stuck")
        bucket = self._bus.topology.catalog_bucket
        keys = {
            f"{PROJECT}.stuck.{run.run_uid}.{receiver_of(r)}": r
            for r in rules
            if quiet >= r.stuck_after
        }
        mark = str(last.seq).encode()
        keys = {k: r for k, r in keys.items() if await self._bus.get_from_leader(bucket, k) != mark}
        if not keys:
            return
        working = await self._reader.nodes(
            run.run_id, NodeQuery(deep=True, state="running", limit=50)
        )
        is_working = any(each.kind in ("task", "resource") for each in working.nodes)
        if found := _why_stuck(await self._reader.explain(run.run_id), last.seq, is_working):
            await self._notifier.queue(found, list(keys.values()))
            for key in keys:  # It is told again only after something has happened.
                await self._bus.put(bucket, key, mark)

    async def _forget(self, run: RunSummary) -> None:
        bucket = self._bus.topology.catalog_bucket
        await self._bus.js.purge_stream(
            f"KV_{bucket}", subject=f"$KV.{bucket}.{PROJECT}.stuck.{run.run_uid}.*"
        )


def _why_stuck(run: Explanation, seq: int, is_working: bool) -> Notification | None:
    """While the run `is_working`, its tasks that wait for a slot or a pool are only in line."""
    if run.finished or run.seq != seq:
        return None
    about = run.model_dump(include={"run_id", "name", "pipeline"})
    notification = Notification(
        id=f"{run.run_uid}.stuck.{seq}", state="stuck", verdict="wait", **about
    )
    fault = next((each for each in run.findings if not each.ok), None)
    node = next((each for each in run.nodes if each.wait or each.waits_for == "pool"), None)
    if fault:
        notification.message, notification.advice = fault.message, fault.fix
    elif node and (node.wait or not is_working):
        notification.node_id, notification.message = node.id, node.reason
        notification.rule, notification.advice = (
            (node.wait.rule, node.wait.advice) if node.wait else (None, "")
        )
    elif run.findings and not is_working:
        notification.message, notification.advice = run.findings[0].message, run.findings[0].fix
    else:
        return None
    return notification

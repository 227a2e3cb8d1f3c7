"""Notices runs that are held up, for the rules that have `stuck` among their states.

A run is stuck if nothing has happened to it for a rule's `stuck_after`, and it waits for something
that is not a person, a time or its own work: a service that is down, a slot, a pool, or the
cluster.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Final

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.cursor import Cursor
from refloat.bus.run_index import RunIndex
from refloat.client.reading import Explanation, Reader
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import utc_now
from refloat.plan.triggers import NotifyRule
from refloat.protocol.pipelines import Notification
from refloat.runs.models import RunSummary
from refloat.runs.views import NodeQuery
from refloat_triggers.notifier import Notifier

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
        self._watched: dict[str, tuple[RunSummary, datetime]] = {}
        """The runs that are under way and wait for no approval, each with when to look at it."""
        self._position, self._reconnects = 0, bus.reconnects

    async def run(self) -> None:
        while True:
            limits = [rule.stuck_after for rule in self._every_rule() if "stuck" in rule.states]
            await asyncio.sleep(min(min(limits) / 2, _LONGEST_PAUSE) if limits else _QUIET_PAUSE)
            with suppress(Unreachable, *BUS_ERRORS):
                if limits:
                    await self._catch_up()
                    for run, due in list(self._watched.values()):
                        try:
                            if due <= utc_now():
                                self._watched[run.run_id] = run, await self._examine(run)
                        except Refused:  # It has been deleted.
                            del self._watched[run.run_id]

    async def _catch_up(self) -> None:
        start = self._position if self._reconnects == self._bus.reconnects else 0
        reconnects, newest = self._bus.reconnects, start
        async with aclosing(RunIndex(self._bus).latest()) as latest:
            async for row in latest:
                if row.position <= start:
                    break
                newest = max(newest, row.position)
                self._watched.pop(row.run_id, None)
                if not (row.finished_at or row.approvals):
                    self._watched[row.run_id] = row.run, utc_now()
        self._position, self._reconnects = newest, reconnects

    async def _examine(self, run: RunSummary) -> datetime:
        """Tell of the run if it is stuck. Return when it is worth looking at again."""
        last, now = await Cursor(self._bus, run.run_id).end(), utc_now()
        quiet, name = (now - (last.time or now)).total_seconds(), f"{run.run_uid}.stuck.{last.seq}"
        rules = await self._notifier.rules_for(run.project, run.stored_as, "stuck")
        if not (
            rules := await self._notifier.not_yet_told(
                name, [r for r in rules if quiet >= r.stuck_after]
            )
        ):
            return now
        running = await self._reader.nodes(
            run.run_id, NodeQuery(deep=True, state="running", limit=50)
        )
        is_working = any(each.kind in ("task", "resource") for each in running.nodes)
        explained = await self._reader.explain(run.run_id)
        if explained.finished or explained.seq != last.seq:
            return now
        if found := _why_stuck(explained, name, is_working):
            await self._notifier.queue(found, rules)
        sleeps = [each.until for each in explained.nodes if each.until and not each.wait]
        return now if found or is_working else min(sleeps, default=now)


def _why_stuck(run: Explanation, name: str, is_working: bool) -> Notification | None:
    """While the run `is_working`, its tasks that wait for a slot or a pool are only in line."""
    about = run.model_dump(include={"run_id", "project", "name"}) | {"pipeline": run.stored_version}
    notification = Notification(id=name, state="stuck", verdict="wait", **about)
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

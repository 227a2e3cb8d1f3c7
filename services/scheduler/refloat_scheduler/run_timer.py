"""Keeps a run's one timer on the bus set for the run's first alarm, or earlier.

A timer that fires early costs only a look at the run, so it is not moved when alarms become
needless. A loop of 100,000 tasks with a timeout then sets it once for each timeout's length.
"""

from datetime import datetime

from refloat.bus.connection import Bus
from refloat.bus.journal import Journal
from refloat.protocol.internal import Timer, TimerFired
from refloat_scheduler.core import RunState
from refloat_scheduler.core.timers import first_alarm


class RunTimer:
    def __init__(self, bus: Bus, *, may_exist: bool = False) -> None:
        self._bus, self._may_exist = bus, may_exist
        self._due: datetime | None = None

    def forget(self) -> None:
        """Call this when the timer has fired, or another scheduler may have replaced it."""
        self._due = None

    async def update(self, run: RunState, journal: Journal) -> None:
        """Raises SequenceConflict if the state is stale. The timer may then be wrong."""
        summary = run.summary
        if summary.finished and self._may_exist:
            await remove_timer(self._bus, summary.run_uid)
            self._due, self._may_exist = None, False
        elif (alarm := first_alarm(run)) and (self._due is None or alarm[0] < self._due):
            fired = TimerFired(run_id=summary.run_id, run_uid=summary.run_uid, due=alarm[0])
            timer = Timer(run_id=summary.run_id, not_before=fired.due, event=fired)
            await self._bus.send(self._bus.topology.timer(summary.run_uid), timer)
            self._due, self._may_exist = fired.due, True
        else:
            return
        # A scheduler that was paused may just have replaced the timer of a newer state. It then
        # learns of that here, loads the run again, and puts the timer right.
        await journal.check_current()


async def remove_timer(bus: Bus, run_uid: str) -> None:
    await bus.js.purge_stream(bus.topology.timers.stream, subject=bus.topology.timer(run_uid))

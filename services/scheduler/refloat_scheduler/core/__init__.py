"""The scheduler's core. It does no I/O, and the time is an argument.

Three functions do everything:

- `decide(run, input)` returns the events that an input causes directly.
- `advance(run)` returns the next event that follows from the state alone, such as scheduling a node
  whose upstream nodes have finished.
- `apply(run, event)` is the only function that changes a state. Live events and replayed ones both
  go through it, so a state is a function of its journal.

`handle` puts them together, and `work.work_for` says which messages an event calls for.
`timers.first_alarm` says when the run next needs a TimerFired.

The state includes what remains to be done. So a commit may end after any event, and whoever loads
the journal goes on from there. No function walks the whole graph for an ordinary input, so the cost
of an input does not grow with the size of the run.
"""

from collections.abc import Iterator
from datetime import datetime

from refloat.protocol.events import Event
from refloat.protocol.internal import ReconcileRequested, TimerFired
from refloat_scheduler.core.advance import advance
from refloat_scheduler.core.apply import apply
from refloat_scheduler.core.decide import decide
from refloat_scheduler.core.state import RunState
from refloat_scheduler.core.timers import first_alarm

__all__ = ["RunState", "accept", "advance", "apply", "decide", "handle", "record", "settle"]


def handle(run: RunState, message: Event, now: datetime) -> Iterator[Event]:
    """Apply and yield the events that follow from one input.

    Raises Refused for a command that cannot apply, which then has changed nothing.
    """
    yield from settle(run, now)
    yield from accept(run, message, now)
    yield from settle(run, now)


def accept(run: RunState, message: Event, now: datetime) -> Iterator[Event]:
    """Apply and yield only the events that an input causes directly.

    Any input but a resume may be accepted before the run has settled.
    """
    if isinstance(message, TimerFired | ReconcileRequested):
        # The clock of the service that kept the timer may be ahead of this one's.
        until = max(now, message.due) if isinstance(message, TimerFired) else now
        while (alarm := first_alarm(run)) and alarm[0] <= until:
            yield from (record(run, event, now) for event in alarm[1])
        return
    for event in decide(run, message):
        # The input itself is not stamped, because it is handled again if the commit fails.
        yield record(run, event.model_copy() if event is message else event, now)


def settle(run: RunState, now: datetime) -> Iterator[Event]:
    """Apply and yield events until the run has to wait for an input."""
    while (event := advance(run, now)) is not None:
        yield record(run, event, now)


def record(run: RunState, event: Event, now: datetime) -> Event:
    """Give a new event its place in the run, and apply it."""
    summary = run.summary
    event.run_id, event.run_uid = summary.run_id, summary.run_uid or event.run_uid
    event.seq, event.time = summary.seq + 1, now
    event.epoch = summary.epoch + (event.type in ("RunSubmitted", "RunResumed"))
    apply(run, event, is_new=True)
    return event

"""The scheduler's core. It does no I/O, and the time is an argument.

- `decide(run, input)` gives the events that an input causes directly.
- `advance(run)` gives the next event that the state itself calls for.
- `apply(run, event)` is the only thing that changes a state, live and in replay alike.

What remains to be done is part of the state, so the journal is valid after any event: a commit
may end anywhere, and whoever loads it goes on from there. Each step costs what it changes.
"""

from collections.abc import Iterator
from datetime import datetime

from refloat.protocol.events import Event
from refloat_scheduler.core.advance import advance
from refloat_scheduler.core.apply import apply
from refloat_scheduler.core.decide import decide
from refloat_scheduler.core.state import RunState

__all__ = ["RunState", "advance", "apply", "decide", "handle", "settle"]


def handle(run: RunState, message: Event, now: datetime) -> Iterator[Event]:
    """Apply and yield what follows from one input. Raises Refused, having changed nothing."""
    yield from settle(run, now)
    for event in decide(run, message):
        # An input is left as it is, since it may be handled again after a lost commit.
        yield _record(run, event.model_copy() if event is message else event, now)
    yield from settle(run, now)


def settle(run: RunState, now: datetime) -> Iterator[Event]:
    """Apply and yield events until the run has to wait for an input."""
    while (event := advance(run, now)) is not None:
        yield _record(run, event, now)


def _record(run: RunState, event: Event, now: datetime) -> Event:
    summary = run.summary
    event.run_id, event.run_uid = summary.run_id, summary.run_uid or event.run_uid
    event.seq, event.time = summary.seq + 1, now
    event.epoch = summary.epoch + (event.type in ("RunSubmitted", "RunResumed"))
    apply(run, event)
    return event

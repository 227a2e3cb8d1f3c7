"""When each attempt of a run was queued, waited, ran and backed off. It does no I/O.

The dashboard draws these spans as bars. They are kept apart from `RunProjection`, so that the
clients, which do not show them, do not pay for them.
"""

from collections import defaultdict
from datetime import datetime
from typing import Literal

from refloat.common.model import Model
from refloat.protocol import events, internal
from refloat.protocol.events import NodeEvent
from refloat.protocol.pools import waiting_for

SpanKind = Literal["queued", "waiting", "running", "backoff"]


class Span(Model):
    """A period that an attempt spent in one state. `end` is null while the period lasts."""

    kind: SpanKind
    attempt: int
    start: datetime
    end: datetime | None = None
    failed: bool = False
    note: str = ""


class Timeline:
    """The spans of every node of one run. Give it each node event once, in order."""

    def __init__(self) -> None:
        self._spans: dict[str, list[Span]] = defaultdict(list)

    def spans(self, node_id: str) -> list[Span]:
        """A node's spans, the oldest first. There are none if it has had no attempt."""
        return self._spans.get(node_id, [])

    def end_epoch(self, at: datetime) -> None:
        for spans in self._spans.values():
            _end_open_span(spans, at)

    def apply(self, event: NodeEvent) -> None:
        spans = self._spans[event.node_id]

        def begin(kind: SpanKind, at: datetime, note: str = "") -> None:
            start = _end_open_span(spans, at)
            spans.append(Span(kind=kind, attempt=event.attempt, start=start, note=note))

        match event:
            case internal.NodeScheduled():
                begin("queued", event.time)
            case events.GateReached():
                begin("waiting", event.time, event.waits_for)
            case internal.PoolWanted():
                begin("waiting", event.time, waiting_for(event.portions))
            case events.NodeWaiting():
                begin("waiting", event.observed_at, event.facts.message or event.facts.reason)
            case internal.NodeUnblocked():
                has_started = any(
                    span.kind == "running" and span.attempt == event.attempt for span in spans
                )
                begin("running" if has_started else "queued", event.observed_at)
            case events.NodeStarted():
                begin("running", event.started_at)
            case events.AttemptEnded():
                _end_open_span(spans, event.finished_at)
                if spans and isinstance(event, events.NodeFailed):
                    spans[-1].failed = True
                    spans[-1].note = event.facts.message or event.facts.reason
            case events.FailureJudged() if event.retry_at:
                begin("backoff", event.time, event.rule)
            case events.RetryRequested() | events.NodeFinished() | internal.PoolAnswered():
                _end_open_span(spans, event.time)


def _end_open_span(spans: list[Span], at: datetime) -> datetime:
    """End the last span if it is open, and return the time at which the next may start.

    The times come from the clocks of several machines, so `at` can be before the span's start.
    """
    if spans and spans[-1].end is None:
        at = max(at, spans[-1].start)
        spans[-1].end = at
    return at

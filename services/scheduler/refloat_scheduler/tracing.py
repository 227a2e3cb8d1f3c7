"""Exports runs, nodes and attempts as OpenTelemetry spans, from the events that are committed.

No span is held open, because a run outlives any one scheduler. Each span's id follows from what it
stands for, and the span is exported whole when that has ended. So a task can be told the id of its
attempt's span before there is one, and any scheduler can finish what another began.

This module is imported only if tracing is on. service.py decides that.
"""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Final

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from refloat.protocol import events, internal, trace_context
from refloat.protocol.endings import RunEnded
from refloat.protocol.events import Event, NodeEvent
from refloat.protocol.node_ids import ancestors, names_in
from refloat.runs.models import RunSummary

_BEGINNINGS: Final = (
    internal.NodeScheduled,
    internal.NodeEntered,
    internal.GraphWanted,
    events.NodeExpanded,
)
_OPEN_NODES: Final = 100_000
_FLUSH_SECONDS: Final = 3
_SCOPE: Final = InstrumentationScope("refloat")


class Tracer:
    def __init__(self) -> None:
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.getenv(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        self._resource = Resource.create({} if named else {"service.name": "refloat"})
        self._processor = BatchSpanProcessor(OTLPSpanExporter())
        self._began: OrderedDict[tuple[str, int, str], datetime] = OrderedDict()
        """When each open node began. One that is not here is taken to begin with its epoch."""

    def traceparent_of(self, run: RunSummary, attempt: NodeEvent) -> str | None:
        """The span in which a task's own spans lie."""
        trace_id, _, flags = _context_of(run)
        if not flags & TraceFlags.SAMPLED:
            return run.traceparent
        return trace_context.written(trace_id, _id(run, attempt.node_id, attempt.attempt), flags)

    def on_commit(self, run: RunSummary, committed: Iterable[Event]) -> None:
        for event in committed:
            if isinstance(event, _BEGINNINGS):
                self._began.setdefault((run.run_uid, event.epoch, event.node_id), event.time)
                if len(self._began) > _OPEN_NODES:
                    self._began.popitem(last=False)
            elif isinstance(event, events.AttemptEnded):
                self._export_attempt(run, event)
            elif isinstance(event, events.NodeFinished):
                self._export_node(run, event)

    def on_ending(self, run: RunSummary, ending: RunEnded) -> None:
        attributes = {f"label.{name}": value for name, value in run.labels.items()}
        failure = ending.cause.message if ending.cause else ending.state
        self._export(
            run,
            f"run {run.name or run.run_id}",
            (_id(run), _context_of(run)[1]),
            (ending.resumed_at or ending.started_at, ending.finished_at),
            attributes | {"state": run.state},
            failure if run.state in ("failed", "rejected") else None,
        )

    def close(self) -> None:
        """Send what is left. A collector that is down must not keep the service from stopping."""
        flushing = threading.Thread(target=self._processor.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)

    def _export_attempt(self, run: RunSummary, end: events.AttemptEnded) -> None:
        facts = end.facts if isinstance(end, events.NodeFailed) else None
        cached_from = end.cached_from if isinstance(end, events.NodeSucceeded) else None
        self._export(
            run,
            f"attempt {names_in(end.node_id)[-1]}",
            (_id(run, end.node_id, end.attempt), _id(run, end.node_id)),
            (end.started_at or end.finished_at, end.finished_at),
            {"node_id": end.node_id, "attempt": end.attempt, "cached": bool(cached_from)},
            (facts.message or facts.reason) if facts else None,
        )

    def _export_node(self, run: RunSummary, end: events.NodeFinished) -> None:
        began = self._began.pop((run.run_uid, end.epoch, end.node_id), None)
        is_instant = end.kept or end.state == "skipped"
        self._export(
            run,
            f"node {names_in(end.node_id)[-1]}",
            (_id(run, end.node_id), _id(run, next(ancestors(end.node_id), ""))),
            (
                began or (not is_instant and (run.resumed_at or run.started_at)) or end.time,
                end.time,
            ),
            {"node_id": end.node_id, "state": end.state, "kept": end.kept},
            end.reason if end.state == "failed" else None,
        )

    def _export(
        self,
        run: RunSummary,
        name: str,
        ids: tuple[int, int],
        times: tuple[datetime, datetime],
        attributes: Mapping[str, str | int | bool],
        failure: str | None,
    ) -> None:
        """`ids` are the span's own and its parent's, which is 0 for the root of a trace."""
        trace_id, _, flags = _context_of(run)
        own, parent = (SpanContext(trace_id, each, False, TraceFlags(flags)) for each in ids)
        start, end = (round(each.timestamp() * 1e6) * 1000 for each in times)
        attributes = {"run_id": run.run_id, "epoch": run.epoch, **attributes}
        self._processor.on_end(
            ReadableSpan(
                name,
                own,
                parent if ids[1] else None,
                self._resource,
                {f"refloat.{key}": value for key, value in attributes.items()},
                status=Status() if failure is None else Status(StatusCode.ERROR, failure[:1000]),
                start_time=start,
                end_time=max(start, end),
                instrumentation_scope=_SCOPE,
            )
        )


def _context_of(run: RunSummary) -> tuple[int, int, int]:
    """The trace's id, the caller's span and the flags. A run with no caller has its own trace."""
    if run.traceparent:
        trace_id, span_id, flags = (int(each, 16) for each in run.traceparent.split("-")[1:])
        return trace_id, span_id, flags
    return int(hashlib.sha256(run.run_uid.encode()).hexdigest()[:32], 16), 0, TraceFlags.SAMPLED


def _id(run: RunSummary, node_id: str = "", attempt: int = 0) -> int:
    text = f"{run.run_uid} {run.epoch} {attempt} {node_id}"
    return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16)

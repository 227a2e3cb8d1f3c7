"""Keeps a run's summary up to date with its events. The scheduler and all readers share this."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from pydantic_core import to_json

from refloat.common import limits
from refloat.common.model import Json
from refloat.expressions.python_values import is_pickle
from refloat.protocol import events
from refloat.protocol.events import Cause, Event, Metrics, NodeEvent
from refloat.runs.models import ListedRun, RunStateName, RunSummary

END_STATES: Final[dict[str, RunStateName]] = {
    "RunSucceeded": "succeeded",
    "RunFailed": "failed",
    "RunCancelled": "cancelled",
    "RunRejected": "rejected",
}
_APPROVALS: Final = {"GateReached": 1, "GateClosed": -1}
_PARAM_BYTES: Final = 500
_PARAMS_BYTES: Final = 4 * limits.KIB
_TEXT_CHARS: Final = 400
_PAST_LABELS: Final = 10


def summarise(run: RunSummary, event: Event) -> None:
    """Bring a summary up to date with the run's next event."""
    run.seq, run.epoch = event.seq, event.epoch
    if isinstance(event, NodeEvent):  # Most events are these, so they skip the checks below.
        if event.type in _APPROVALS and getattr(event, "waits_for", None) == "approval":
            run.approvals += _APPROVALS[event.type]
        return
    if isinstance(run, ListedRun):
        _add_to_listing(run, event)
    match event:
        case events.RunSubmitted():
            run.run_uid, run.started_at = event.run_uid, event.time
            run.project, run.submitted_by = event.project or run.project, event.by
            run.backend, run.git = event.backend or run.backend, event.git
            run.labels, run.traceparent = event.labels, event.traceparent
            run.pipeline, run.trigger = event.pipeline, event.trigger
            run.priority = event.priority or 0
        case events.RunStarted():
            run.name, run.state, run.priority = event.name, "running", event.priority
            # After a resume, the labels describe the last end's outputs until the next one.
            run.labels = event.labels | run.labels
        case events.RunCancelRequested():
            run.cancelling = True
        case events.RunResumed():
            has_compiled = run.name and run.state != "rejected"
            run.state, run.metrics = "running" if has_compiled else "pending", {}
            run.resumed_at, run.finished_at = event.time, None
            run.traceparent = event.traceparent or run.traceparent
            if revised := event.revision and event.revision.submission:
                run.revised_from = None if revised.pipeline else run.pipeline or run.revised_from
                run.pipeline, run.git = revised.pipeline, revised.git
        case events.Ending():
            outputs = event.outputs if isinstance(event, events.RunSucceeded) else {}
            run.metrics = first_metrics(
                numbers_in(outputs) | pickled_numbers(outputs) | event.metrics
            )
            run.labels = run.labels if event.labels is None else event.labels
        case events.RunRejected():
            run.name = event.name
    if event.type in END_STATES:
        run.state, run.finished_at = END_STATES[event.type], event.time
        run.approvals, run.cancelling = 0, False


def numbers_in(values: Mapping[str, Json]) -> Metrics:
    """The entries that are numbers, and that a float can hold."""
    return {
        name: float(value)
        for name, value in values.items()
        if type(value) in (int, float) and abs(value) < 1e308
    }


def pickled_numbers(outputs: Mapping[str, Json]) -> Metrics:
    """The outputs that are numbers of NumPy and the like, and the floats in a pickled result.

    One such number, or one NaN, is enough for the whole dict that a step returns to be pickled.
    """
    outlines = {n: v["metadata"].get("outline") for n, v in outputs.items() if is_pickle(v)}
    found: Metrics = {}
    # A task may write any metadata, and a secret in it may have been masked.
    with suppress(AttributeError, TypeError, ValueError):
        parts = (outlines.get("result") or {}).get("item", {})
        for name, part in ({str(json.loads(k)): v for k, v in parts.items()} | outlines).items():
            if "number" in part or type(part.get("value")) is float:
                number = float(part.get("number", part.get("value")))
                found[name] = number if math.isfinite(number) else None
    return found


def first_metrics(metrics: Metrics) -> Metrics:
    """As many as the limit allows, so that an entry of the index stays small."""
    short = [each for each in metrics.items() if len(each[0]) <= limits.LABEL_CHARS]
    return dict(short[: limits.METRICS])


def _add_to_listing(run: ListedRun, event: Event) -> None:
    match event:
        case events.RunSubmitted() | events.RunStarted():
            run.params = _short_values(event.params)
        case events.RunResumed():
            run.cause = None
        case events.RunFailed():
            run.cause = _shortened(event.cause)
        case events.RunRejected() if event.problems:
            first = event.problems[0]
            message = f"{first.path}: {first.message}".removeprefix(": ")
            cause = Cause(verdict="fatal", rule="rejected", message=message, advice=first.fix)
            run.cause = _shortened(cause)
    if isinstance(event, events.Ending) and event.labels not in (None, run.labels):
        if run.labelled_at:
            run.past_labels = [*run.past_labels, (run.labelled_at, run.labels)][-_PAST_LABELS:]
        run.labelled_at = event.time
    if isinstance(event, events.Ending) and (won := [labels for _, labels in event.wins]):
        run.wins = [each for each in run.wins if each[1] not in won] + event.wins


def _short_values(params: Mapping[str, Json]) -> dict[str, Json]:
    kept, room = {}, _PARAMS_BYTES
    for name, value in params.items():
        is_long = isinstance(value, str | list | dict) and len(value) > _PARAM_BYTES
        if not is_long and (size := len(to_json([name, value]))) <= min(room, _PARAM_BYTES):
            kept[name], room = value, room - size
    return kept


def _shortened(cause: Cause) -> Cause:
    texts = {"message": cause.message[:_TEXT_CHARS], "advice": cause.advice[:_TEXT_CHARS]}
    return cause.model_copy(update=texts)

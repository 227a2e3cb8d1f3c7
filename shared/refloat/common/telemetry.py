"""Prometheus metrics. Until a process asks for them, noting one costs nothing."""

import re
import time
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from nats.aio.msg import Msg
    from prometheus_client import CollectorRegistry

METRICS: Final = {
    "queue_messages": (
        "Gauge",
        "Messages in a queue, `waiting` or `held` by a replica",
        "queue state",
    ),
    "queue_lag_seconds": (
        "Histogram",
        "From when a message is stored until a service first has it",
        "queue",
    ),
    "dispatch_seconds": (
        "Histogram",
        "From when an attempt is scheduled until its process starts",
        "backend",
    ),
    "commit_seconds": ("Histogram", "One commit, with the work that it publishes", ""),
    "runs_ended_total": ("Counter", "Epochs that have ended", "state"),
    "verdicts_total": ("Counter", "Verdicts given", "verdict rule"),
    "attempts": ("Gauge", "Attempts that this executor has", "backend"),
    "dead_letters_total": ("Counter", "Messages that were set aside", ""),
}
_BUCKETS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)
_VERBS: Final = {"Gauge": "set", "Histogram": "observe", "Counter": "inc"}

_live: dict[str, Any] = {}


def enable() -> "CollectorRegistry":
    import prometheus_client

    for name, (kind, meaning, labels) in METRICS.items():
        if name not in _live:
            extra = {"buckets": _BUCKETS} if kind == "Histogram" else {}
            _live[name] = getattr(prometheus_client, kind)(
                f"refloat_{name}", meaning, labels.split(), **extra
            )
    return prometheus_client.REGISTRY


def note(name: str, value: float = 1, **labels: str) -> None:
    if metric := _live.get(name):
        getattr(metric.labels(**labels) if labels else metric, _VERBS[METRICS[name][0]])(value)


def queue_label(name: str) -> str:
    """Without a partition's number or a run's id, which would make a series each."""
    return re.sub(r"^(partition|process|kubernetes)-.*", r"\1", name)


def delivered(message: "Msg") -> None:
    if _live and message.metadata.num_delivered == 1:
        note("queue_lag_seconds", age(message), queue=queue_label(message.metadata.consumer))


def age(message: "Msg") -> float:
    return max(time.time() - message.metadata.timestamp.timestamp(), 0)

"""The Prometheus metrics of the services.

`metrics` is None until a process serves them, so other commands pay neither for importing the
library nor for recording. Callers therefore write `if metrics := telemetry.metrics:`.
"""

import re
import time
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from nats.aio.msg import Msg

_BUCKETS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)


class Metrics:
    """Every metric that a service can export. Creating this object registers them."""

    def __init__(self) -> None:
        from prometheus_client import Counter, Gauge, Histogram

        self.queue_messages = Gauge(
            "refloat_queue_messages",
            "Messages in a queue, `waiting` or `held` by a replica",
            ["queue", "state"],
        )
        self.queue_lag = Histogram(
            "refloat_queue_lag_seconds",
            "From when a message is stored until a service first has it",
            ["queue"],
            buckets=_BUCKETS,
        )
        self.dispatch = Histogram(
            "refloat_dispatch_seconds",
            "From when an attempt is scheduled until its process starts",
            ["backend"],
            buckets=_BUCKETS,
        )
        self.commit = Histogram(
            "refloat_commit_seconds",
            "One commit, with the work that it publishes",
            buckets=_BUCKETS,
        )
        self.runs_ended = Counter("refloat_runs_ended_total", "Epochs that have ended", ["state"])
        self.verdicts = Counter("refloat_verdicts_total", "Verdicts given", ["verdict", "rule"])
        self.attempts = Gauge("refloat_attempts", "Attempts that this executor has", ["backend"])
        self.dead_letters = Counter("refloat_dead_letters_total", "Messages that were set aside")


metrics: Metrics | None = None


def enable() -> Metrics:
    """Start recording, into the library's default registry."""
    global metrics
    metrics = metrics or Metrics()
    return metrics


def queue_label(name: str) -> str:
    """Return a queue's name without its partition number or run id, for use as a label.

    Otherwise Prometheus would keep a separate time series for every partition and every run.
    """
    return re.sub(r"^(partition|process|kubernetes)-.*", r"\1", name)


def record_delivery(message: "Msg") -> None:
    """Record how long a message waited in its queue. Redeliveries are not counted."""
    if metrics and message.metadata.num_delivered == 1:
        metrics.queue_lag.labels(queue_label(message.metadata.consumer)).observe(
            _seconds_since_stored(message)
        )


def _seconds_since_stored(message: "Msg") -> float:
    return max(time.time() - message.metadata.timestamp.timestamp(), 0)

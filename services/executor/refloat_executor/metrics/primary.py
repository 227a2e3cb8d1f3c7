"""Which of a trial's pods report its metrics."""

from contextlib import suppress

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.plan.manifests import as_pod, at
from refloat.plan.model import Task
from refloat.plan.search import Collector
from refloat.plan.terms import evaluate
from refloat.protocol.internal import AttemptRequest


def is_primary(collector: Collector, pod: Json) -> bool:
    """Whether `pod` has the labels with which the collector selects the pods that report."""
    return collector.pod_labels.items() <= (at(pod, "metadata.labels") or {}).items()


def reports_metrics(request: AttemptRequest) -> bool:
    """Whether the attempt's metrics are to be read.

    It is true for any resource with a collector, because `is_primary` then decides pod by pod.
    """
    body, collector = request.body, request.collector
    if collector is None or not collector.pod_labels or not isinstance(body, Task):
        return collector is not None
    with suppress(Invalid):
        return body.pod is not None and is_primary(
            collector, as_pod(evaluate(body.pod.term, {"inputs": request.inputs}))
        )
    return False

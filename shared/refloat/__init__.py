"""Refloat runs ML pipelines on Kubernetes or as local processes.

Only the names in `__all__` are public. The subpackages hold the code that Refloat's own services
share, and may change in any release. To write a pipeline, start with `task`, `pipeline` and `run`.
To submit and follow runs, start with `Client` or `BlockingClient`.

Each name is imported on first use. This file travels with every Python step, whose image has only
the package `steps`, and which must not wait for pydantic or NATS to be imported.
"""

TYPE_CHECKING = False  # Importing `typing` would slow the start of every step.
if TYPE_CHECKING:
    from refloat.client.asynchronous import Client
    from refloat.client.blocking import BlockingClient
    from refloat.client.running import run
    from refloat.common.errors import RefloatError, Refused, Unreachable
    from refloat.common.problems import Problem
    from refloat.plan.search import Trial
    from refloat.protocol.events import (
        Event,
        FailureJudged,
        Forecast,
        GateClosed,
        GateReached,
        NodeExpanded,
        NodeFailed,
        NodeFinished,
        NodesResumed,
        NodeStarted,
        NodeSucceeded,
        NodeWaiting,
        RetryRequested,
        RunCancelled,
        RunFailed,
        RunRejected,
        RunResumed,
        RunStarted,
        RunSubmitted,
        RunSucceeded,
    )
    from refloat.protocol.pipelines import Firing, StoredPipeline
    from refloat.runs.models import Attempt, Failure, Node, Run, RunSummary
    from refloat.steps.decorators import pipeline, task
    from refloat.steps.errors import Fatal
    from refloat.steps.gates import approval, sleep
    from refloat.steps.labels import label, previous
    from refloat.steps.metrics import report

__all__ = [
    "Attempt",
    "BlockingClient",
    "Client",
    "Event",
    "Failure",
    "FailureJudged",
    "Fatal",
    "Firing",
    "Forecast",
    "GateClosed",
    "GateReached",
    "Node",
    "NodeExpanded",
    "NodeFailed",
    "NodeFinished",
    "NodeStarted",
    "NodeSucceeded",
    "NodeWaiting",
    "NodesResumed",
    "Problem",
    "RefloatError",
    "Refused",
    "RetryRequested",
    "Run",
    "RunCancelled",
    "RunFailed",
    "RunRejected",
    "RunResumed",
    "RunStarted",
    "RunSubmitted",
    "RunSucceeded",
    "RunSummary",
    "StoredPipeline",
    "Trial",
    "Unreachable",
    "approval",
    "label",
    "pipeline",
    "previous",
    "report",
    "run",
    "sleep",
    "task",
]


_MODULES = {
    "client.asynchronous": "Client",
    "client.blocking": "BlockingClient",
    "common.errors": "RefloatError Refused Unreachable",
    "common.problems": "Problem",
    "plan.search": "Trial",
    "protocol.pipelines": "Firing StoredPipeline",
    "runs.models": "Attempt Failure Node Run RunSummary",
    "steps.decorators": "pipeline task",
    "steps.gates": "approval sleep",
    "steps.labels": "label previous",
    "steps.metrics": "report",
    "steps.errors": "Fatal",
    "steps.starting": "run",
}
"""The names by their modules. All others are events."""

if not TYPE_CHECKING:  # A type checker would take any name for valid.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'refloat' has no attribute {name!r}")
        found = (module for module, names in _MODULES.items() if name in names.split())
        module = f"refloat.{next(found, 'protocol.events')}"
        try:
            value = getattr(__import__(module, fromlist=[name]), name)
        except ImportError as error:
            value = __import__("refloat.steps.starting", fromlist=["absent"]).absent(name, error)
        globals()[name] = value
        return value

    def __dir__():
        return __all__

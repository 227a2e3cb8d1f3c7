"""Refloat runs ML pipelines on Kubernetes or as local processes.

Only the names in `__all__` are public. The subpackages hold the code that Refloat's own services
share, and may change in any release. To use Refloat from Python, start with `Client` or
`BlockingClient`.
"""

from typing import TYPE_CHECKING

from refloat.common.errors import RefloatError, Refused, Unreachable
from refloat.common.problems import Problem
from refloat.plan.search import Trial
from refloat.protocol.events import (
    Event,
    FailureJudged,
    Forecast,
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
from refloat.runs.models import Attempt, Failure, Node, Run, RunSummary

if TYPE_CHECKING:
    from refloat.client.asynchronous import Client
    from refloat.client.blocking import BlockingClient

__all__ = [
    "Attempt",
    "BlockingClient",
    "Client",
    "Event",
    "Failure",
    "FailureJudged",
    "Forecast",
    "Node",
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
    "Trial",
    "Unreachable",
]


def __getattr__(name: str) -> object:
    # The clients are imported on first use, because they import the NATS library. That is slow, and
    # `refloat check` and the services' cores never need it.
    if name == "Client":
        from refloat.client.asynchronous import Client

        return Client
    if name == "BlockingClient":
        from refloat.client.blocking import BlockingClient

        return BlockingClient
    raise AttributeError(f"module 'refloat' has no attribute {name!r}")

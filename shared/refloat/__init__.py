"""Refloat runs ML pipelines on Kubernetes or as local processes.

Only the names in `__all__` are public. The submodules are what Refloat's own services share, and
may change in any release.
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
    # The client brings in the NATS library, which `refloat check` and the cores never need.
    if name == "Client":
        from refloat.client.asynchronous import Client

        return Client
    if name == "BlockingClient":
        from refloat.client.blocking import BlockingClient

        return BlockingClient
    raise AttributeError(f"module 'refloat' has no attribute {name!r}")

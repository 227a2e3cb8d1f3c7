"""Refloat runs ML pipelines on Kubernetes or as local processes.

Only the names in `__all__` are public. The submodules are what Refloat's own services share, and
may change in any release.
"""

from typing import TYPE_CHECKING

from refloat.errors import RefloatError, Refused, Unreachable
from refloat.events import (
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
from refloat.problems import Problem
from refloat.results import Attempt, Failure, Node, Run, RunSummary
from refloat.search import Trial

if TYPE_CHECKING:
    from refloat.blocking import BlockingClient
    from refloat.client import Client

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
        from refloat.client import Client

        return Client
    if name == "BlockingClient":
        from refloat.blocking import BlockingClient

        return BlockingClient
    raise AttributeError(f"module 'refloat' has no attribute {name!r}")

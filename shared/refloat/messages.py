"""What the services say only to each other, and how any message is read."""

from datetime import datetime
from typing import Annotated, Final, Literal

from pydantic import Field

from refloat.events import (
    COMMANDS,
    PUBLIC_EVENTS,
    Event,
    Message,
    NodeEvent,
    NodeFailed,
    NodeWaiting,
    RetryRequested,
    StopCause,
)
from refloat.model import Json, Model
from refloat.plan import Plan, RetryPolicy, Task


class RunCompiled(Event):
    type: Literal["RunCompiled"] = "RunCompiled"
    plan: Plan
    params: dict[str, Json]


class NodeScheduled(NodeEvent):
    type: Literal["NodeScheduled"] = "NodeScheduled"
    inputs: dict[str, Json]


class NodeUnblocked(NodeEvent):
    """What the attempt was waiting for has happened, though it has not started yet."""

    type: Literal["NodeUnblocked"] = "NodeUnblocked"
    observed_at: datetime


class NodeStopRequested(NodeEvent):
    type: Literal["NodeStopRequested"] = "NodeStopRequested"
    cause: StopCause


class TimeoutReached(NodeEvent):
    type: Literal["TimeoutReached"] = "TimeoutReached"


class WaitExpired(NodeEvent):
    """The attempt has waited as long as `rule` allows, which may be not at all."""

    type: Literal["WaitExpired"] = "WaitExpired"
    rule: str
    judged_seq: int


class AttemptRequest(NodeEvent):
    """Work for an executor: everything it needs to run one attempt."""

    type: Literal["AttemptRequest"] = "AttemptRequest"
    task: Task
    inputs: dict[str, Json]


class VerdictRequest(Message):
    """Work for the retry service: a committed failure, with the policy and the budgets spent."""

    type: Literal["VerdictRequest"] = "VerdictRequest"
    event: Annotated[NodeFailed | NodeWaiting, Field(discriminator="type")]
    policy: RetryPolicy
    timeout: float | None
    user_spent: int
    system_spent: int


class Timer(Message):
    """An event that the retry service reports to the scheduler when it is due."""

    type: Literal["Timer"] = "Timer"
    not_before: datetime
    event: Annotated[RetryRequested | TimeoutReached | WaitExpired, Field(discriminator="type")]


class FileRequest(NodeEvent):
    """Ask an executor for a piece of an attempt's log, or of one of its `path` outputs."""

    type: Literal["FileRequest"] = "FileRequest"
    output: str | None = None
    """None asks for the log."""
    member: str | None = None
    """A file of the output. None asks for the list of its files, as JSON."""
    offset: int = 0


class Member(Model):
    """An entry of an artifact. An artifact that is one file has one, whose name is empty."""

    name: str
    size: int | None
    """None for a folder."""
    executable: bool = False


_INTERNAL: Final = (
    RunCompiled,
    NodeScheduled,
    NodeUnblocked,
    NodeStopRequested,
    TimeoutReached,
    WaitExpired,
    AttemptRequest,
    VerdictRequest,
    Timer,
)
_TYPES: Final[dict[str, type[Message]]] = {
    kind.__name__: kind for kind in (*COMMANDS, *PUBLIC_EVENTS, *_INTERNAL)
}


def parse(fields: Json) -> Message:
    """The message that `fields` spell out. One of a type from a later release is a bare Event."""
    kind = fields.get("type") if isinstance(fields, dict) else None
    return _TYPES.get(str(kind), Event).model_validate(fields)

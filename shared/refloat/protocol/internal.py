"""What the services say only to each other, and how any message is read."""

from datetime import datetime
from typing import Annotated, Final, Literal, TypeAlias

from pydantic import ConfigDict, Field

from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.plan.model import Origin, Plan, RetryPolicy, Runnable
from refloat.plan.search import Collector, Objective, Study, Trial
from refloat.protocol.events import (
    COMMANDS,
    PUBLIC_EVENTS,
    Cause,
    Dependency,
    Event,
    Facts,
    Leftover,
    Message,
    NodeEvent,
    NodeFailed,
    NodeWaiting,
    Resources,
    RetryRequested,
    RunRetryRequested,
    RunSubmitted,
    StopCause,
)

ERROR_HEADER: Final = "Refloat-Error"
"""Marks an executor's reply about a file as an error. Its value is the error's code."""


class Refusal(Model):
    """What the cluster said to a dry run."""

    origin: Origin
    facts: Facts
    may_be_created: bool
    """Whether another step might create something that is missing."""


class ResultsToCheck(Model):
    """What must be as it was for a run's results to hold. Only an executor can check that."""

    dependencies: list[Dependency] = Field(default_factory=list)
    artifacts: list[str] = Field(default_factory=list)


class CompileRequest(Message):
    """Work for the compiler: a submission, or one as a retry would revise it."""

    type: Literal["CompileRequest"] = "CompileRequest"
    submission: RunSubmitted
    retry: RunRetryRequested | None = None
    premises: ResultsToCheck = Field(default_factory=ResultsToCheck)


class Declared(Model):
    """A parameter as its pipeline declares it."""

    type: str
    required: bool


class Compilation(Event):
    """On its way from the compiler to the scheduler.

    It passes an executor if it has `path` parameters to store, results to check, or a dry run to
    make. If the cluster refuses anything it passes the retry service too, which makes problems of
    the certain refusals. For a retry that changes nothing, the scheduler sends it to the executor
    with the plan that the run has.
    """

    type: Literal["Compilation"] = "Compilation"
    plan: Plan | None = None
    params: dict[str, Json] = Field(default_factory=dict)
    problems: list[Problem] = Field(default_factory=list)
    refusals: list[Refusal] = Field(default_factory=list)
    revising: CompileRequest | None = None
    broken: ResultsToCheck = Field(default_factory=ResultsToCheck)
    """Those of the retry's premises that no longer hold."""
    declared: dict[str, Declared] = Field(default_factory=dict)
    """In the answer to a check: every parameter, also those that have no value."""


class RunCompiled(Event):
    type: Literal["RunCompiled"] = "RunCompiled"
    plan: Plan
    params: dict[str, Json]


class NodeScheduled(NodeEvent):
    type: Literal["NodeScheduled"] = "NodeScheduled"
    inputs: dict[str, Json]
    identity: str


class NodeEntered(NodeEvent):
    """A call begins. `nodes` are those of its graph."""

    type: Literal["NodeEntered"] = "NodeEntered"
    inputs: dict[str, Json]
    nodes: list[str]


class NodeExpanded(NodeEvent):
    """A loop begins. Its items stay these for as long as its inputs do."""

    type: Literal["NodeExpanded"] = "NodeExpanded"
    items: list[Json]
    objective: Objective | None = None
    """A search's, whose first items are those that it had before a retry."""


class TrialsWanted(NodeEvent):
    type: Literal["TrialsWanted"] = "TrialsWanted"
    count: int


class ProposalRequest(NodeEvent):
    """Work for the tuner: all that it needs to know, since it remembers nothing."""

    type: Literal["ProposalRequest"] = "ProposalRequest"
    study: Study
    trials: list[Trial]
    count: int


class TrialsProposed(NodeEvent):
    """The answer to the TrialsWanted of `wanted_seq`. It has fewer if there are no more for now."""

    type: Literal["TrialsProposed"] = "TrialsProposed"
    wanted_seq: int
    points: list[dict[str, Json]]
    error: str = ""


class NodeMeasured(NodeEvent):
    """More of the objective's curve, from its report number `offset` on."""

    type: Literal["NodeMeasured"] = "NodeMeasured"
    offset: int
    values: list[float]


class TrialStopped(NodeEvent):
    type: Literal["TrialStopped"] = "TrialStopped"
    reason: str


class SearchEnded(NodeEvent):
    """It needs no more trials, and those under way are stopped."""

    type: Literal["SearchEnded"] = "SearchEnded"
    reason: str
    failure: Cause | None = None


class DeadlineReached(Event):
    """The time of the epoch that it names is up."""

    type: Literal["DeadlineReached"] = "DeadlineReached"


class NodeUnblocked(NodeEvent):
    """What the attempt was waiting for has happened."""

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


class RemovalRequested(NodeEvent):
    """The run is ending, so what this node left must go. It is work for an executor too."""

    type: Literal["RemovalRequested"] = "RemovalRequested"
    leftover: Leftover


class LeftoverRemoved(NodeEvent):
    type: Literal["LeftoverRemoved"] = "LeftoverRemoved"


class Placement(Model):
    """What earlier attempts have taught about where, and how large, to run."""

    sizes: dict[str, Resources] = Field(default_factory=dict)
    avoid_hosts: list[str] = Field(default_factory=list)
    spot: bool = False


class AttemptRequest(NodeEvent):
    """Work for an executor: everything it needs to run one attempt."""

    type: Literal["AttemptRequest"] = "AttemptRequest"
    body: Runnable
    inputs: dict[str, Json]
    identity: str = ""
    placement: Placement = Field(default_factory=Placement)
    log_patterns: list[str] = Field(default_factory=list)
    cache_key: str | None = None
    """Where in the cache its result goes, and with `use_cache` where one may be found."""
    use_cache: bool = False
    effects_key: str | None = None
    """Set if later steps read its side effects. Only its latest execution left those in place."""
    collector: Collector | None = None
    """It is part of a trial, and this is how it reports."""


class VerdictRequest(Message):
    """Work for the retry service: a committed failure, with the policy and the budgets spent."""

    type: Literal["VerdictRequest"] = "VerdictRequest"
    event: Annotated[NodeFailed | NodeWaiting, Field(discriminator="type")]
    policy: RetryPolicy
    timeout: float | None
    user_spent: int
    system_spent: int
    first_at: datetime | None = None


class Deletion(Event):
    """Work for the scheduler itself, and then for an executor: remove all of a run."""

    type: Literal["Deletion"] = "Deletion"


class ClaimsExpired(Event):
    """No copy of a deleted run's work can still be on its way."""

    type: Literal["ClaimsExpired"] = "ClaimsExpired"


Delayed: TypeAlias = RetryRequested | TimeoutReached | WaitExpired | DeadlineReached | ClaimsExpired


class Timer(Message):
    """An event that the retry service reports to the scheduler when it is due."""

    type: Literal["Timer"] = "Timer"
    not_before: datetime
    event: Annotated[Delayed, Field(discriminator="type")]


class FileRequest(NodeEvent):
    """Ask an executor for a piece of an attempt's log, or of an artifact."""

    type: Literal["FileRequest"] = "FileRequest"
    uri: str | None = None
    """None asks for the attempt's own `record`."""
    record: Literal["log", "manifest"] = "log"
    member: str | None = None
    """A file of the artifact. None asks for the list of its files, as JSON."""
    offset: int = 0


class Piece(Model):
    """A part of a file that is uploaded, or with no `data` a folder."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    offset: int = 0
    data: bytes | None = None
    executable: bool = False


class Upload(Model):
    """One request of an upload. All of them go to the same executor, in order."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    id: str = Field(pattern="^[0-9a-f]{16}$")
    pieces: list[Piece] = Field(default_factory=list)
    finish: str | None = Field(default=None, pattern="^[^/]+$")
    """In the last request, the name of the file or the folder."""


class Member(Model):
    """An entry of an artifact. An artifact that is one file has one, whose name is empty."""

    name: str
    size: int | None
    """None for a folder."""
    executable: bool = False
    modified: float = 0
    digest: str = ""
    """A file's SHA-256, if the artifact is in the content store."""
    link: str | None = None
    """If the entry is a symbolic link, its target."""

    @property
    def is_folder(self) -> bool:
        return self.size is None

    @property
    def is_file(self) -> bool:
        return self.size is not None and self.link is None


_INTERNAL: Final = (
    CompileRequest,
    Compilation,
    NodeEntered,
    NodeExpanded,
    TrialsWanted,
    ProposalRequest,
    TrialsProposed,
    NodeMeasured,
    TrialStopped,
    SearchEnded,
    DeadlineReached,
    RunCompiled,
    RemovalRequested,
    LeftoverRemoved,
    NodeScheduled,
    NodeUnblocked,
    NodeStopRequested,
    TimeoutReached,
    WaitExpired,
    AttemptRequest,
    VerdictRequest,
    Timer,
    Deletion,
    ClaimsExpired,
)
_TYPES: Final[dict[str, type[Message]]] = {
    kind.__name__: kind for kind in (*COMMANDS, *PUBLIC_EVENTS, *_INTERNAL)
}


def parse(fields: Json) -> Message:
    """The message that `fields` spell out. Raises ValueError for an unknown type or field."""
    kind = fields.get("type") if isinstance(fields, dict) else None
    if (model := _TYPES.get(str(kind))) is None:
        raise ValueError(f"{kind!r} is not a type of message")
    if not fields.keys() <= (known := model.__pydantic_fields__.keys()):
        raise ValueError(f"a {kind} has no field {min(fields.keys() - known)!r}")
    message: Message = model.__pydantic_validator__.validate_python(fields)
    return message

"""The messages that are not public, and `parse`, which reads a message of any type.

There are four sorts:

- *Work* goes from the scheduler to another service's queue, after a commit.
- *Reports* go from another service to the scheduler.
- Internal events are committed to the journal beside the public ones. The scheduler reads them to
  rebuild its state, and the projection reads some of them too.
- Requests for files go from a client to an executor, which replies at once.

A report may be committed as it is, and a committed event may also be sent as work.
"""

from datetime import datetime
from typing import Annotated, Final, Literal

from pydantic import ConfigDict, Field

from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.model import Generated, Memo, Origin, Plan, RetryPolicy, Reuse, Runnable
from refloat.plan.previous import Previous
from refloat.plan.search import Collector, Study
from refloat.protocol.catalog import NotificationRequest
from refloat.protocol.events import (
    COMMANDS,
    PUBLIC_EVENTS,
    Cause,
    Dependency,
    Event,
    Facts,
    Leftover,
    Message,
    Metrics,
    NodeEvent,
    NodeFailed,
    NodeWaiting,
    Resources,
    RunRetryRequested,
    RunSubmitted,
    StopCause,
)
from refloat.protocol.pools import Portion
from refloat.protocol.projects import ProjectName

ERROR_HEADER: Final = "Refloat-Error"
"""Marks an executor's reply about a file as an error. Its value is the error's code."""
DEAD_LETTER_ADVICE: Final = "`refloat doctor` lists it. Remove the cause, and then retry the run."


class Refusal(Model):
    """The Kubernetes API server's refusal of an object in a dry run."""

    origin: Origin
    facts: Facts
    may_be_created: bool
    """Whether something that is missing might yet be created, for example by an earlier node."""


class ResultsToCheck(Model):
    """The dependencies and artifacts behind a run's results. Only an executor can check them."""

    dependencies: list[Dependency] = Field(default_factory=list)
    artifacts: list[str] = Field(default_factory=list)


class CompileRequest(Message):
    """Asks the compiler to compile a submission, or a submission as a resume would revise it.

    The scheduler sends it as work. Clients and the gateway also send it as a plain request, to
    check a source without starting a run.
    """

    type: Literal["CompileRequest"] = "CompileRequest"
    submission: RunSubmitted
    retry: RunRetryRequested | None = None
    premises: ResultsToCheck = Field(default_factory=ResultsToCheck)
    """For a resume, what must be unchanged if the run's results are to be kept."""
    previous: dict[str, Previous] = Field(default_factory=dict)
    """For a resume, the earlier runs that were found before, and that it keeps."""
    stored_as: str = ""
    """For a resume, the name of the stored pipeline to which the run belongs."""
    deploying: bool = False
    """Whether the check is for storing the pipeline, whose runs may give further parameters."""


class Declared(Model):
    """A parameter as its pipeline declares it."""

    type: str
    required: bool
    description: str = ""
    choices: list[Json] = Field(default_factory=list)


class Compilation(Event):
    """The compiler's answer to a CompileRequest, on its way to the scheduler.

    It goes through an executor if it has `path` parameters to store, results to check, or a dry run
    to make. If the cluster refuses anything, it goes through the retry service too, which turns the
    refusals that are certain into problems. For a resume that changes nothing, the scheduler itself
    sends one to the executor, with the plan that the run has.

    If the request was only a check, the answer goes straight back to its sender.
    """

    type: Literal["Compilation"] = "Compilation"
    project: ProjectName = DEFAULT_PROJECT
    name: str = ""
    """The pipeline's name, which may be known although there is no plan."""
    plan: Plan | None = None
    params: dict[str, Json] = Field(default_factory=dict)
    problems: list[Problem] = Field(default_factory=list)
    refusals: list[Refusal] = Field(default_factory=list)
    revising: CompileRequest | None = None
    """For a resume, the request that this answers."""
    broken: ResultsToCheck = Field(default_factory=ResultsToCheck)
    """The entries of `revising.premises` that an executor found to be changed or damaged."""
    declared: dict[str, Declared] = Field(default_factory=dict)
    """In the answer to a check: every parameter, including those that have no value."""


class RunCompiled(Event):
    """Stores the run's plan in its journal.

    The scheduler commits it for a Compilation that has no problems. The gateway reads it too.
    """

    type: Literal["RunCompiled"] = "RunCompiled"
    plan: Plan
    params: dict[str, Json]


class NodeScheduled(NodeEvent):
    """A node gets a new attempt, with these inputs.

    The scheduler commits it, and then sends an AttemptRequest. The projection reads it too.
    """

    type: Literal["NodeScheduled"] = "NodeScheduled"
    inputs: dict[str, Json]
    identity: str


class NodeEntered(NodeEvent):
    """A group begins. `nodes` are the nodes of its graph.

    The scheduler commits it, and the projection reads it too.
    """

    type: Literal["NodeEntered"] = "NodeEntered"
    inputs: dict[str, Json]
    nodes: list[str]


class GraphWanted(NodeEvent):
    """A node needs the graph of a source that the run has made.

    The scheduler commits it, and then sends a GraphRequest.
    """

    type: Literal["GraphWanted"] = "GraphWanted"
    inputs: dict[str, Json]


class GraphRequest(NodeEvent):
    """Asks the compiler for that graph. The source can use the files of the `submission`."""

    type: Literal["GraphRequest"] = "GraphRequest"
    submission: RunSubmitted
    inputs: dict[str, Json]
    inherited: Generated


class GraphCompiled(NodeEvent):
    """The answer to the GraphWanted whose `seq` is `wanted_seq`.

    The compiler reports it to the scheduler, which commits it, or a NodeFailed for its problems.
    """

    type: Literal["GraphCompiled"] = "GraphCompiled"
    wanted_seq: int
    plan: Plan | None = None
    params: dict[str, Json] = Field(default_factory=dict)
    problems: list[Problem] = Field(default_factory=list)


class PoolWanted(NodeEvent):
    """A node cannot start until it holds these parts of pools.

    The scheduler commits it, and then enters the node in the ledger. The projection reads it too.
    """

    type: Literal["PoolWanted"] = "PoolWanted"
    portions: list[Portion]
    challenges: bool = False
    """Whether they stand for the run's champions. The run then holds them until it ends."""


class PoolAnswered(NodeEvent):
    """The answer to the PoolWanted whose `seq` is `wanted_seq`.

    Whichever scheduler changes the ledger reports it. A grant is committed, and a refusal becomes a
    NodeFailed.
    """

    type: Literal["PoolAnswered"] = "PoolAnswered"
    wanted_seq: int
    answer: Literal["granted", "too_large", "deadlocked", "outdated"]
    reason: str = ""


class GateDue(NodeEvent):
    """A gate's time has come. The scheduler then commits a GateClosed in its place."""

    type: Literal["GateDue"] = "GateDue"


class TrialsWanted(NodeEvent):
    """A search has room for `count` more trials.

    The scheduler commits it, and then sends a ProposalRequest.
    """

    type: Literal["TrialsWanted"] = "TrialsWanted"
    count: int


class ProposalRequest(NodeEvent):
    """Asks for a search's next points. The scheduler sends it to the tuner.

    It holds the study and all trials so far, because the tuner keeps no state.
    """

    type: Literal["ProposalRequest"] = "ProposalRequest"
    study: Study
    trials: list[str]
    """As `in_pages` gives them."""
    count: int
    spare: int = 0
    """How many further points to make ahead."""


class TrialsProposed(NodeEvent):
    """The answer to the TrialsWanted whose `seq` is `wanted_seq`.

    The tuner reports it to the scheduler, which commits it. It has fewer points than were wanted if
    there are no more to try for now. With a `wanted_seq` of 0, the scheduler has taken them from
    the `spare` of an earlier answer.
    """

    type: Literal["TrialsProposed"] = "TrialsProposed"
    wanted_seq: int
    points: list[dict[str, Json]]
    parents: list[int | None] = Field(default_factory=list)
    """With `pbt`, the parent of each point's trial."""
    spare: list[dict[str, Json]] = Field(default_factory=list)
    error: str = ""


class NodeMeasured(NodeEvent):
    """More values of a running trial's objective, of which the first has the index `offset`.

    An executor reports it to the scheduler, which commits it and may stop the trial early.
    """

    type: Literal["NodeMeasured"] = "NodeMeasured"
    offset: int
    values: list[float | None]
    """None stands for NaN or an infinity."""


class TrialStopped(NodeEvent):
    """A trial is stopped early, because of the values that it has reported.

    The scheduler commits it, and is its only reader.
    """

    type: Literal["TrialStopped"] = "TrialStopped"
    reason: str


class SearchEnded(NodeEvent):
    """A search needs no more trials, and those under way are stopped.

    The scheduler commits it, and is its only reader.
    """

    type: Literal["SearchEnded"] = "SearchEnded"
    reason: str
    failure: Cause | None = None


class DeadlineReached(Event):
    """The run's deadline has passed, in the epoch that this event names.

    The scheduler commits it when it is due.
    """

    type: Literal["DeadlineReached"] = "DeadlineReached"


class LimitReached(Event):
    """The run has grown past a limit. The scheduler commits it, and stops the run."""

    type: Literal["LimitReached"] = "LimitReached"
    message: str


class NodeUnblocked(NodeEvent):
    """What the attempt was waiting for has happened.

    An executor reports it to the scheduler, which commits it. The projection reads it too.
    """

    type: Literal["NodeUnblocked"] = "NodeUnblocked"
    observed_at: datetime


class NodeStopRequested(NodeEvent):
    """An attempt must stop.

    The scheduler commits it, marks the attempt's claim, and sends it to the executor that holds the
    claim.
    """

    type: Literal["NodeStopRequested"] = "NodeStopRequested"
    cause: StopCause


class TimeoutReached(NodeEvent):
    """The attempt has run for as long as it may.

    When it is due, the scheduler commits a NodeStopRequested in its place.
    """

    type: Literal["TimeoutReached"] = "TimeoutReached"
    resumed_seq: int = 0
    """The end of the suspension from which this timeout was counted, if there has been one."""


class WaitExpired(NodeEvent):
    """The attempt has waited for as long as `rule` allows.

    When it is due, the scheduler commits a NodeStopRequested in its place. The retry service
    reports it at once if the rule allows no wait.
    """

    type: Literal["WaitExpired"] = "WaitExpired"
    rule: str
    judged_seq: int


class RemovalRequested(NodeEvent):
    """The run is ending, so this node's leftover must be removed.

    The scheduler commits it, and sends it to an executor through the attempts queue.
    """

    type: Literal["RemovalRequested"] = "RemovalRequested"
    leftover: Leftover


class LeftoverRemoved(NodeEvent):
    """The answer to a RemovalRequested.

    An executor reports it to the scheduler, which commits it. The run ends only after that.
    """

    type: Literal["LeftoverRemoved"] = "LeftoverRemoved"


class Placement(Model):
    """Where an attempt should run and how large it should be, given the earlier attempts."""

    sizes: dict[str, Resources] = Field(default_factory=dict)
    """For a task by the container's name, and for a resource by its field in the manifest."""
    avoid_hosts: list[str] = Field(default_factory=list)
    spot: bool = False
    """Whether the attempt may run on a spot cluster node."""


class AttemptRequest(NodeEvent):
    """Everything that is needed to run one attempt. The scheduler sends it to an executor."""

    type: Literal["AttemptRequest"] = "AttemptRequest"
    project: ProjectName = DEFAULT_PROJECT
    body: Runnable
    inputs: dict[str, Json]
    identity: str = ""
    placement: Placement = Field(default_factory=Placement)
    log_patterns: list[str] = Field(default_factory=list)
    """What the task's retry rules look for in the log, which only the executor can read."""
    cache_key: str | None = None
    """The key under which the result is cached. With `use_cache`, it is also looked up first."""
    use_cache: bool = False
    memo: Memo | None = None
    effects_key: str | None = None
    """Set if later nodes read the task's side effects.

    Each execution overwrites those, so only the latest one under this key may serve from the cache.
    """
    collector: Collector | None = None
    """How to read the attempt's metrics, if it is part of a trial."""
    traceparent: str | None = None
    """The span in which the task's own spans lie."""
    priority: int = 0
    reuse: Reuse | None = None


class VerdictRequest(Message):
    """Asks for a verdict on a committed failure or wait.

    The scheduler sends it to the retry service, with the node's policy and the budgets that it has
    spent.
    """

    type: Literal["VerdictRequest"] = "VerdictRequest"
    event: Annotated[NodeFailed | NodeWaiting, Field(discriminator="type")]
    policy: RetryPolicy
    timeout: float | None
    user_spent: int
    system_spent: int
    first_at: datetime | None = None
    """When the node's first attempt was scheduled. The policy's `within` counts from then."""


class Deletion(Event):
    """Remove everything of a deleted run.

    The scheduler removes what is on the bus, and sends this to an executor, which removes the run's
    files.
    """

    type: Literal["Deletion"] = "Deletion"
    project: ProjectName = DEFAULT_PROJECT


class ClaimsExpired(Event):
    """A deleted run's claims can be removed, as no copy of its work can still be on its way.

    The scheduler sends it in a Timer, and removes the claims when the retry service reports it.
    """

    type: Literal["ClaimsExpired"] = "ClaimsExpired"


class TimerFired(Event):
    """It is now `due`, so whatever the run has set for that time or earlier must happen.

    The scheduler sends it in the run's one Timer, and the retry service reports it.
    """

    type: Literal["TimerFired"] = "TimerFired"
    due: datetime


class ReconcileRequested(Event):
    """Compare the run with its claims and its queued work. A scheduler reports it to itself."""

    type: Literal["ReconcileRequested"] = "ReconcileRequested"


class DeadLettered(Event):
    """One of the run's messages was set aside, so whatever waits for it must fail.

    Whichever service gave up on the message reports it to the scheduler. It is not committed.
    """

    type: Literal["DeadLettered"] = "DeadLettered"
    kind: str
    """The type of that message."""
    reason: str
    node_id: str | None = None
    attempt: int = 0


class Timer(Message):
    """An event that must not happen before a certain time.

    The scheduler sends it to the retry service, which reports `event` back when it is due.
    """

    type: Literal["Timer"] = "Timer"
    not_before: datetime
    event: Annotated[TimerFired | ClaimsExpired, Field(discriminator="type")]


class FileRequest(NodeEvent):
    """Asks for a piece of an attempt's log or manifest, or of an artifact.

    A client sends it to an executor, which replies with the bytes from `offset` on.
    """

    type: Literal["FileRequest"] = "FileRequest"
    project: ProjectName = DEFAULT_PROJECT
    uri: str | None = None
    """The artifact's URI. None asks for the attempt's log or manifest, as `record` says."""
    record: Literal["log", "manifest"] = "log"
    member: str | None = None
    """A file of the artifact. None asks for the list of its files, as JSON."""
    offset: int = 0
    only_own: bool = False
    """Whether an artifact counts as missing unless the run has made it, or owns it."""
    wanted: Literal["bytes", "size", "reports"] = "bytes"
    """Of a log, it can also ask for the size, or for the `Reports` from `offset` on, as JSON."""
    collector: Collector | None = None
    """How a search reads metrics from that log."""


class Reports(Model):
    """The metrics that a part of a log reports."""

    rows: list[Metrics]
    """The values of each report, in order."""
    offset: int
    """Where the next part begins."""
    has_more: bool


class Lookup(Model):
    """A question about the cluster, as one project's runs see it. An executor replies at once."""

    project: ProjectName
    question: list[str]


class Piece(Model):
    """A part of a file that is being uploaded. Without `data`, it is a folder."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    offset: int = 0
    data: bytes | None = None
    executable: bool = False


class Upload(Model):
    """One request of an upload. A client sends all of them to the same executor, in order."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    id: str = Field(pattern="^[0-9a-f]{16}$")
    project: ProjectName = DEFAULT_PROJECT
    pieces: list[Piece] = Field(default_factory=list)
    finish: str | None = Field(default=None, pattern="^[^/]+$")
    """Set only in the last request, to the name of the uploaded file or folder."""
    digest: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """Offers content by its digest alone. The reply is empty unless the store has it already."""


class Member(Model):
    """An entry of an artifact. If the artifact is a single file, its one entry has no name."""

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
    GraphWanted,
    GraphRequest,
    GraphCompiled,
    PoolWanted,
    PoolAnswered,
    GateDue,
    TrialsWanted,
    ProposalRequest,
    TrialsProposed,
    NodeMeasured,
    TrialStopped,
    SearchEnded,
    DeadlineReached,
    LimitReached,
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
    TimerFired,
    ReconcileRequested,
    DeadLettered,
    NotificationRequest,
)
_TYPES: Final[dict[str, type[Message]]] = {
    kind.__name__: kind for kind in (*COMMANDS, *PUBLIC_EVENTS, *_INTERNAL)
}


def parse(fields: Json) -> Message:
    """Build the message with these fields. Raises ValueError for an unknown type or field."""
    kind = fields.get("type") if isinstance(fields, dict) else None
    if (model := _TYPES.get(str(kind))) is None:
        raise ValueError(f"{kind!r} is not a type of message")
    if not fields.keys() <= (known := model.__pydantic_fields__.keys()):
        raise ValueError(f"a {kind} has no field {min(fields.keys() - known)!r}")
    message: Message = model.__pydantic_validator__.validate_python(fields)
    return message

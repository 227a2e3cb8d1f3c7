"""The commands and events that users program against. docs/events.schema.json pins them."""

from datetime import UTC, datetime
from typing import Annotated, Final, Literal, TypeAlias

from pydantic import Base64Bytes, ConfigDict, Field, PositiveInt, StringConstraints
from pydantic.json_schema import SkipJsonSchema

from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.plan.model import Backend, Plan
from refloat.plan.search import Measures, Trial

FORMAT_VERSION: Final = 2
"""Of all that an installation stores. bus/format.py checks it."""
RUN_ID_PATTERN: Final = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
UNSET: Final = "unset"
"""The digest of a dependency that does not exist, such as a variable that is not set."""
COMMAND_ID_PATTERN: Final = r"[A-Za-z0-9_-]{1,128}"

RunId: TypeAlias = Annotated[str, StringConstraints(pattern=f"^{RUN_ID_PATTERN}$")]
CommandId: TypeAlias = Annotated[str, StringConstraints(pattern=f"^{COMMAND_ID_PATTERN}$")]
Verdict: TypeAlias = Literal["fatal", "wait", "system", "user"]
NodeOutcome: TypeAlias = Literal["succeeded", "failed", "cancelled", "skipped"]
StopCause: TypeAlias = Literal["cancel", "timeout", "wait"]
Stage: TypeAlias = Literal["prepare", "create", "start", "run", "collect"]


class Message(Model):
    """Anything on the bus that concerns one run."""

    type: str
    run_id: RunId = ""


class Event(Message):
    """Something that happened to a run. The scheduler fills in these fields as it commits."""

    run_uid: str = ""
    """Tells apart runs that had the same id."""
    seq: int = 0
    epoch: int = 0
    time: datetime = datetime(1970, 1, 1, tzinfo=UTC)
    version: int = FORMAT_VERSION


class Command(Event):
    """A request to the scheduler."""

    command_id: CommandId | None = None
    if_epoch: int | None = None


class EncodedFile(Model):
    """A submitted file that is not plain text, or is executable."""

    base64: Base64Bytes
    executable: bool = False


class LocalFiles(Model):
    """What a client read from its own machine, so that a retry there can tell if it has changed."""

    host: str
    file: str | None = None
    """The pipeline's absolute path."""
    digests: dict[str, str] = Field(default_factory=dict)
    """Of each file that went into the pipeline, by its absolute path."""
    uploads: dict[str, tuple[str, str]] = Field(default_factory=dict)
    """For each parameter that was uploaded, its path and a digest of its files' sizes and times."""


class RunSubmitted(Command):
    """Start a run. It is also the first event of the run's journal."""

    type: Literal["RunSubmitted"] = "RunSubmitted"
    source: str
    params: dict[str, Json] = Field(default_factory=dict)
    files: dict[str, str | EncodedFile] = Field(default_factory=dict)
    pipelines: dict[str, str] = Field(default_factory=dict)
    """The source of each pipeline that a task names, by its path from the main one."""
    backend: Backend | None = None
    cache: bool = True
    trials: PositiveInt | None = None
    """In place of each search's own number."""
    local: SkipJsonSchema[LocalFiles | None] = None


class RunCancelRequested(Command):
    """Stop what is running and end the run."""

    type: Literal["RunCancelRequested"] = "RunCancelRequested"


class RunRetryRequested(Command):
    """Resume a run, keeping each result whose definition and inputs are unchanged."""

    type: Literal["RunRetryRequested"] = "RunRetryRequested"
    params: dict[str, Json] = Field(default_factory=dict)
    source: str | None = None
    files: dict[str, str | EncodedFile] = Field(default_factory=dict)
    pipelines: dict[str, str] = Field(default_factory=dict)
    from_nodes: list[str] = Field(default_factory=list)
    """Run these again, and what depends on them, even if they succeeded."""
    keep_nodes: list[str] = Field(default_factory=list)
    """Keep the results of these, even if they have changed."""
    only_nodes: list[str] = Field(default_factory=list)
    """Retry only these failed nodes. The run need not have ended."""
    trials: PositiveInt | None = None
    cache: bool | None = None
    dry_run: bool = False
    local: SkipJsonSchema[LocalFiles | None] = None

    @property
    def revises(self) -> bool:
        return self.source is not None or bool(self.params or self.trials)


class RunDeleteRequested(Command):
    """Remove a run that has ended, with its logs and artifacts. Its id can then be used again."""

    type: Literal["RunDeleteRequested"] = "RunDeleteRequested"


class Forecast(Model):
    """What a retry would do with a node. `undecided` depends on what earlier nodes produce."""

    node_id: str
    action: Literal["keep", "run", "skip", "undecided"]
    reason: str


class CommandAccepted(Message):
    """The command is in the journal. `epoch` is the one in which it took effect."""

    type: Literal["CommandAccepted"] = "CommandAccepted"
    command_id: str
    epoch: int
    forecast: list[Forecast] | None = None
    """The answer to a dry run, which commits nothing."""


class CommandRefused(Model):
    """The command changed nothing."""

    type: Literal["CommandRefused"] = "CommandRefused"
    run_id: str | None
    command_id: str
    code: str
    message: str
    problems: list[Problem] = Field(default_factory=list)


class Failure(Model):
    """Why an attempt or a run failed, whose fault it is, and what to do."""

    verdict: Verdict
    rule: str
    message: str
    advice: str


class Cause(Failure):
    """The failure that ended a run, and the node where it happened, if it was a node's."""

    node_id: str | None = None


class RunStarted(Event):
    """The source, or a revision of it, compiled. `params` includes the defaults."""

    type: Literal["RunStarted"] = "RunStarted"
    name: str
    params: dict[str, Json]
    nodes: list[str]
    """Those at the top. Nodes inside groups and loops appear as they are reached."""
    notes: list[Problem] = Field(default_factory=list)


class Revision(Model):
    submission: RunSubmitted
    plan: Plan
    params: dict[str, Json]


class Reopening(Event):
    command_id: str | None = None
    nodes: list[str]
    """These are decided afresh, with fresh budgets. One whose result still holds is kept."""
    groups: list[str] = Field(default_factory=list)
    """These go on from where they were."""
    discard: SkipJsonSchema[list[str]] = Field(default_factory=list)
    keep: SkipJsonSchema[list[str]] = Field(default_factory=list)
    cache: SkipJsonSchema[bool | None] = None
    outdated: SkipJsonSchema[dict[str, str]] = Field(default_factory=dict)
    """For each node whose result no longer holds although its identity may be the same, why."""


class NodesResumed(Reopening):
    """Failed nodes are retried while the run goes on."""

    type: Literal["NodesResumed"] = "NodesResumed"


class RunResumed(Reopening):
    """A new epoch begins. If the source or the parameters changed, RunStarted follows."""

    type: Literal["RunResumed"] = "RunResumed"
    revision: SkipJsonSchema[Revision | None] = None


class RunSucceeded(Event):
    type: Literal["RunSucceeded"] = "RunSucceeded"
    outputs: dict[str, Json]


class RunFailed(Event):
    type: Literal["RunFailed"] = "RunFailed"
    cause: Cause


class RunCancelled(Event):
    type: Literal["RunCancelled"] = "RunCancelled"


class RunRejected(Event):
    """The submission is invalid. Nothing ran."""

    type: Literal["RunRejected"] = "RunRejected"
    problems: list[Problem]


class Resources(Model):
    requests: dict[str, str] = Field(default_factory=dict)
    limits: dict[str, str] = Field(default_factory=dict)


class Facts(Model):
    """What an executor saw. It passes no judgement."""

    stage: Stage
    reason: str
    message: str = ""
    fix: str = ""
    """Set by a check that knows how the value should have been written."""
    exit_code: int | None = None
    http_status: int | None = None
    disruption: str | None = None
    """Why the platform took the pod away, if it said."""
    stopped: StopCause | None = None
    host: str | None = None
    """The cluster's node on which it happened."""
    container: str | None = None
    resources: Resources | None = None
    """What that container had."""
    declared: Literal["fatal"] | None = None
    retry_after: float | None = None
    """These two are the task's own word on its failure."""
    log_tail: str = ""
    log_matches: list[str] = Field(default_factory=list)
    """Those of the rules' log patterns that were found."""


class NodeEvent(Event):
    node_id: str
    attempt: int
    """Counts from 1 and never repeats within a run. It is 0 for a node that never ran."""


class NodeStarted(NodeEvent):
    """The attempt's process is running."""

    type: Literal["NodeStarted"] = "NodeStarted"
    started_at: datetime
    executor: str = ""


class NodeWaiting(NodeEvent):
    """Something keeps the attempt from starting, or from going on."""

    type: Literal["NodeWaiting"] = "NodeWaiting"
    observed_at: datetime
    facts: Facts


class Dependency(Model):
    """Something outside the plan that can change a result, as it was when the result was made."""

    model_config = ConfigDict(frozen=True)

    kind: Literal[
        "cluster", "image", "secret", "config map", "variable", "program", "Python environment",
        "module", "input",
    ]  # fmt: skip
    name: str
    where: str = ""
    """Whatever else the back end needs in order to look at it again. Users never see it."""
    digest: str | None = None
    """None if it could not be known. Such a dependency never counts as unchanged."""
    made_by: str = ""
    """The node of the same run that made it, and whose object goes when the run ends."""


class AttemptEnded(NodeEvent):
    started_at: datetime | None = None
    finished_at: datetime
    measures: SkipJsonSchema[Measures | None] = None
    executor: SkipJsonSchema[str] = ""
    dependencies: SkipJsonSchema[list[Dependency]] = Field(default_factory=list)


class Leftover(Model):
    """An object that outlives its attempt, for later steps to use."""

    path: str
    uid: str
    holds_data: bool


class NodeSucceeded(AttemptEnded):
    type: Literal["NodeSucceeded"] = "NodeSucceeded"
    outputs: dict[str, Json]
    cached_from: str | None = None
    """The run that made these outputs, if they come from the cache."""
    leftover: SkipJsonSchema[Leftover | None] = None
    undeclared: SkipJsonSchema[dict[str, Json]] = Field(default_factory=dict)
    """What it wrote that no output names."""
    origin: SkipJsonSchema[str] = ""
    """For a result from the cache, the key of the attempt that made it."""


class NodeFailed(AttemptEnded):
    """An attempt ended badly. A verdict follows, unless the run is being cancelled."""

    type: Literal["NodeFailed"] = "NodeFailed"
    facts: Facts
    outputs: dict[str, Json] = Field(default_factory=dict)
    """What the attempt had written, for downloading."""


class Budget(Model):
    """Retries of one kind, counting the one that a verdict grants."""

    spent: int
    limit: int


class FailureJudged(NodeEvent, Failure):
    """The verdict on the NodeFailed or NodeWaiting whose `seq` is `judged_seq`."""

    type: Literal["FailureJudged"] = "FailureJudged"
    judged_seq: int
    evidence: str
    budget: Budget | None = None
    retry_at: datetime | None = None
    """When the next attempt is due. Null if there will be none."""
    deadline: datetime | None = None
    """When a `wait` gives up."""
    resize: dict[str, Resources] = Field(default_factory=dict)
    """What later attempts get, by container."""
    avoid_host: str | None = None


class RetryRequested(NodeEvent):
    """The backoff after `attempt` is over."""

    type: Literal["RetryRequested"] = "RetryRequested"


class NodeFinished(NodeEvent):
    """The node has ended, for this epoch."""

    type: Literal["NodeFinished"] = "NodeFinished"
    state: NodeOutcome
    outputs: dict[str, Json] = Field(default_factory=dict)
    reason: str = ""
    kept: bool = False
    """Whether this is its result from before a retry."""
    tolerated: bool = False
    """Whether its failure is allowed."""
    trial: Trial | None = None


COMMANDS: Final = (RunSubmitted, RunCancelRequested, RunRetryRequested, RunDeleteRequested)
EPOCH_ENDS: Final = (RunSucceeded, RunFailed, RunCancelled, RunRejected)
PUBLIC_EVENTS: Final = (
    RunSubmitted,
    RunStarted,
    RunResumed,
    NodesResumed,
    *EPOCH_ENDS,
    NodeStarted,
    NodeWaiting,
    NodeSucceeded,
    NodeFailed,
    FailureJudged,
    RetryRequested,
    NodeFinished,
)

"""The commands and events that users program against.

A command goes from a client to the scheduler. An event is public once the scheduler has committed
it to the run's journal, whichever service reported it first. Clients and the gateway read events
from the journal or the status subjects, and the scheduler reads them again to rebuild its state.

`scripts/generate` writes docs/events.schema.json from these models, with their class docstrings.
A field marked `SkipJsonSchema` is stored like any other, but is not part of the public interface.
"""

from datetime import UTC, datetime
from typing import Annotated, Final, Literal, TypeAlias

from pydantic import Base64Bytes, ConfigDict, Field, PositiveInt, StringConstraints
from pydantic.json_schema import SkipJsonSchema

from refloat.common import limits
from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.codebase import Codebase
from refloat.plan.gates import Question
from refloat.plan.model import BackendName, Plan
from refloat.plan.search import Measures, Objective, Trial
from refloat.plan.triggers import PIPELINE_NAME_PATTERN, TriggerKind
from refloat.protocol.projects import ProjectName

FORMAT_VERSION: Final = 2
"""The version of everything that an installation stores. bus/stored_format.py checks it."""
RUN_ID_PATTERN: Final = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
UNSET: Final = "unset"
"""The digest of a dependency that does not exist, such as a variable that is not set."""
COMMAND_ID_PATTERN: Final = r"[A-Za-z0-9_-]{1,128}"
LABEL_PATTERN: Final = r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}"

RunId: TypeAlias = Annotated[str, StringConstraints(pattern=f"^{RUN_ID_PATTERN}$")]
CommandId: TypeAlias = Annotated[str, StringConstraints(pattern=f"^{COMMAND_ID_PATTERN}$")]
LabelName: TypeAlias = Annotated[str, StringConstraints(pattern=f"^{LABEL_PATTERN}$")]
Labels: TypeAlias = Annotated[
    dict[LabelName, Annotated[str, StringConstraints(max_length=limits.LABEL_CHARS)]],
    Field(max_length=limits.LABELS),
]
Metrics: TypeAlias = dict[str, float | None]
"""The last value of each metric. It is None if that was not a finite number."""
Verdict: TypeAlias = Literal["fatal", "wait", "system", "user"]
NodeOutcome: TypeAlias = Literal["succeeded", "failed", "cancelled", "skipped"]
StopCause: TypeAlias = Literal["cancel", "timeout", "wait"]
GateKind: TypeAlias = Literal["approval", "sleep"]
GateOutcome: TypeAlias = Literal["approved", "rejected", "elapsed", "timed_out", "cancelled"]
VERSION_PATTERN: Final = rf"{PIPELINE_NAME_PATTERN}@(latest|[1-9][0-9]{{0,8}})"
Priority: TypeAlias = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Sender: TypeAlias = Annotated[str, StringConstraints(max_length=256)]
Stage: TypeAlias = Literal["prepare", "create", "start", "run", "collect"]


class Message(Model):
    """The base of every message on the bus that concerns one run."""

    type: str
    run_id: RunId = ""


class Event(Message):
    """Something that happened to a run. The scheduler fills in these fields as it commits."""

    run_uid: str = ""
    """Tells apart runs that had the same id."""
    seq: int = 0
    """The event's number in its run, from 1. It is 0 until the event is committed."""
    epoch: int = 0
    time: datetime = datetime(1970, 1, 1, tzinfo=UTC)
    version: int = FORMAT_VERSION


class Command(Event):
    """A client's request to the scheduler. It is an Event, because most are committed as sent."""

    command_id: CommandId | None = None
    """Names the subject of the reply. A copy with the same id is answered, but not applied."""
    if_epoch: int | None = None
    """If it is set, the command is refused unless the run is in this epoch."""
    project: ProjectName | None = None
    """A new run's project, by default `default`. Any other command is then only for a run of it."""
    by: Sender = ""
    """Who sends it. The gateway fills this in, and a program on the bus is taken at its word."""
    traceparent: SkipJsonSchema[str | None] = None
    """The sender's span. A program gives it as a header."""

    def is_for(self, project: str) -> bool:
        """Whether it may apply to an existing run of this project."""
        return self.project in (None, project)


class EncodedFile(Model):
    """A submitted file that is not plain text, or is executable."""

    base64: Base64Bytes
    executable: bool = False


class LocalFiles(Model):
    """The files that a client read from its own machine for a submission.

    A client that resumes the run on the same machine uses this to tell whether they have changed.
    """

    seal: str = ""
    """Shows the machine that wrote the record that it did, and for this run."""
    file: str | None = None
    """The pipeline's absolute path."""
    digests: dict[str, str] = Field(default_factory=dict)
    """The digest of each file that went into the pipeline, by its absolute path."""
    templates: list[str] = Field(default_factory=list)
    """The absolute paths at which Argo's templates were looked for."""
    uploads: dict[str, tuple[str, str]] = Field(default_factory=dict)
    """For each parameter that was uploaded, its path and a digest of its files' sizes and times."""
    codebase: str | None = None
    """The absolute path of the codebase of its Python steps."""
    made_modules: list[str] = Field(default_factory=list)
    """The codebase's modules that were made from a notebook or from a running script."""
    implied: list[str] = Field(default_factory=list)
    """The parameters whose values came from the pipeline's own code."""
    reloads: bool = False
    """Whether a resume takes the code as it is now without being asked, as for Python steps."""


class Triggered(Model):
    """What started a run that nobody submitted."""

    # It is both written and read, and must have one schema for the two.
    model_config = ConfigDict(json_schema_serialization_defaults_required=False)

    kind: TriggerKind
    time: datetime
    """The scheduled time, or when the run ended, the event came or the file was found."""
    source: str = Field(default="", max_length=2048)
    """The id of that run, the event's name or the file's URI."""
    chain: list[str] = Field(default_factory=list, max_length=100)
    """The names of the runs that led to this one, each by triggering the next."""


class Git(Model):
    """The state of the git repository from which a pipeline was sent."""

    # It is both written and read, and must have one schema for the two.
    model_config = ConfigDict(json_schema_serialization_defaults_required=False)

    commit: str = Field(pattern="^[0-9a-f]{40}([0-9a-f]{24})?$")
    clean: bool
    """Whether the working tree was exactly that commit."""


class RunSubmitted(Command):
    """Start a run.

    A client sends it to the scheduler, which commits it as the first event of the run's journal.
    """

    type: Literal["RunSubmitted"] = "RunSubmitted"
    source: str = ""
    pipeline: Annotated[str, StringConstraints(pattern=f"^{VERSION_PATTERN}$")] | None = None
    """A stored pipeline to run in place of a `source`, as `name@3` or `name@latest`. The committed
    event has the version's number, and its source and files.
    """
    params: dict[str, Json] = Field(default_factory=dict)
    files: dict[str, str | EncodedFile] = Field(default_factory=dict)
    pipelines: dict[str, str] = Field(default_factory=dict)
    """The source of each pipeline that a task names, by its path from the main one.

    An entry that holds Argo's templates may have any name, since they are found by their own.
    """
    backend: BackendName | None = None
    cache: bool = True
    reuse: bool = False
    """Gives `reuse: true` to every task that does not state it."""
    trials: PositiveInt | None = None
    """Overrides the number of trials of every search."""
    labels: Labels = Field(default_factory=dict)
    """The submitter's own names and values, by which to find the run. They change no result."""
    priority: Priority | None = None
    """Runs with a higher one go first, for slots and in pools. Without one it is 0."""
    trigger: Triggered | None = None
    git: Git | None = None
    codebase: SkipJsonSchema[Codebase | None] = None
    local: SkipJsonSchema[LocalFiles | None] = None

    @property
    def chosen_project(self) -> str:
        return self.project or DEFAULT_PROJECT


class RunCancelRequested(Command):
    """Stop what is running, and end the run.

    A client sends it to the scheduler.
    """

    type: Literal["RunCancelRequested"] = "RunCancelRequested"
    force: bool = False
    """End the run at once, without waiting for its attempts to stop, and without `finally`."""


class RunRetryRequested(Command):
    """Resume a run, keeping each result whose definition and inputs are unchanged.

    A client sends it to the scheduler, which commits a RunResumed or a NodesResumed in its place.
    """

    type: Literal["RunRetryRequested"] = "RunRetryRequested"
    params: dict[str, Json] = Field(default_factory=dict)
    source: str | None = None
    pipeline: SkipJsonSchema[str | None] = None
    """The stored version that `source` is, if it is one."""
    files: dict[str, str | EncodedFile] = Field(default_factory=dict)
    pipelines: dict[str, str] = Field(default_factory=dict)
    from_nodes: list[str] = Field(default_factory=list)
    """Run these nodes again, and what depends on them, even if they succeeded."""
    keep_nodes: list[str] = Field(default_factory=list)
    """Keep the results of these nodes, even if they have changed."""
    only_nodes: list[str] = Field(default_factory=list)
    """Retry only these failed nodes. The run need not have ended."""
    trials: PositiveInt | None = None
    cache: bool | None = None
    dry_run: bool = False
    git: Git | None = None
    """Where `source` comes from."""
    codebase: SkipJsonSchema[Codebase | None] = None
    local: SkipJsonSchema[LocalFiles | None] = None

    @property
    def revises(self) -> bool:
        """Whether the command changes the run, which must then be compiled again."""
        return self.source is not None or bool(self.params or self.trials)


class RunDeleteRequested(Command):
    """Remove a run that has ended, with its logs and artifacts. Its id can then be used again.

    A client sends it to the scheduler. The scheduler also sends it to itself when a run's retention
    is over.
    """

    type: Literal["RunDeleteRequested"] = "RunDeleteRequested"


class ApprovalAnswered(Command):
    """Approve or reject a node that waits for that.

    A client sends it to the scheduler, which commits a GateClosed in its place.
    """

    type: Literal["ApprovalAnswered"] = "ApprovalAnswered"
    node_id: str
    approved: bool
    principals: SkipJsonSchema[list[str] | None] = None
    """Those that the gateway knows the sender to have. Without them, `approvers` do not apply."""
    params: dict[str, Json] = Field(default_factory=dict)
    """The values that the approval asks for."""
    comment: str = Field(default="", max_length=2000)


class Forecast(Model):
    """What a resume would do with a node. `undecided` depends on what earlier nodes produce."""

    node_id: str
    action: Literal["keep", "run", "skip", "undecided"]
    reason: str
    tasks: int | None = 1
    """How many tasks the node stands for. It is null for a loop whose items are not known yet."""


class CommandAccepted(Message):
    """The command is in the journal. `epoch` is the one in which it took effect.

    The scheduler sends this reply to the client that sent the command.
    """

    type: Literal["CommandAccepted"] = "CommandAccepted"
    command_id: str
    epoch: int
    forecast: list[Forecast] | None = None
    """The answer to a RunRetryRequested with `dry_run`, which commits nothing."""


class CommandRefused(Model):
    """The command changed nothing. `code` says why for programs, and `message` for people.

    The scheduler sends this reply to the client that sent the command.
    """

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
    """The failure that ended a run or a group. `node_id` is the node that failed, if one did."""

    node_id: str | None = None


class RunStarted(Event):
    """The source, or a revision of it, has compiled. `params` includes the defaults.

    The scheduler commits it, and clients read it.
    """

    type: Literal["RunStarted"] = "RunStarted"
    name: str
    params: dict[str, Json]
    nodes: list[str]
    """The top-level nodes. Nodes inside groups and loops appear as they are reached."""
    notes: list[Problem] = Field(default_factory=list)
    priority: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    """The pipeline's own labels, as far as they are known before its tasks have run."""


class Revision(Model):
    """A run's submission as a resume has changed it, with the plan and parameters from it."""

    submission: RunSubmitted
    plan: Plan
    params: dict[str, Json]


class Reopening(Event):
    """The fields that RunResumed and NodesResumed share, which say what is decided again."""

    command_id: str | None = None
    by: str = ""
    nodes: list[str]
    """The nodes that are decided again, with new budgets. A result that still holds is kept."""
    groups: list[str] = Field(default_factory=list)
    """The groups, loops and searches that go on from where they were."""
    discard: SkipJsonSchema[list[str]] = Field(default_factory=list)
    """The nodes that must run again, without their own result or one from the cache."""
    keep: SkipJsonSchema[list[str]] = Field(default_factory=list)
    """The nodes whose results are kept even if they have changed."""
    cache: SkipJsonSchema[bool | None] = None
    """Whether the run uses the cache from here on. None leaves that as it was."""
    outdated: SkipJsonSchema[dict[str, str]] = Field(default_factory=dict)
    """The reason for each node whose result is outdated, even if its identity is the same."""


class NodesResumed(Reopening):
    """Failed nodes are tried again while the run goes on, in the same epoch.

    The scheduler commits it for a RunRetryRequested, and clients read it.
    """

    type: Literal["NodesResumed"] = "NodesResumed"


class RunResumed(Reopening):
    """A new epoch begins. If the source or the parameters changed, RunStarted follows.

    The scheduler commits it for a RunRetryRequested, and clients read it.
    """

    type: Literal["RunResumed"] = "RunResumed"
    revision: SkipJsonSchema[Revision | None] = None
    traceparent: SkipJsonSchema[str | None] = None


class Ending(Event):
    """The fields that RunSucceeded, RunFailed and RunCancelled share."""

    metrics: Metrics = Field(default_factory=dict)
    labels: dict[str, str] | None = None
    """All the run's labels from now on. It is null if they stay as they were."""
    outputs_so_far: SkipJsonSchema[dict[str, Json]] = Field(default_factory=dict)
    """If it did not succeed, the outputs that `previous` gives to a later run."""
    wins: SkipJsonSchema[list[tuple[datetime, dict[str, str]]]] = Field(default_factory=list)
    """For each champion that the run has replaced, when it did, and the champion's labels."""

    @property
    def has_evaluated(self) -> bool:
        """False for an end that has worked out no outputs and no labels, as by a forced cancel."""
        return self.labels is not None or isinstance(self, RunSucceeded)


class RunSucceeded(Ending):
    """The epoch has ended in success, with the pipeline's outputs.

    The scheduler commits it, and clients read it.
    """

    type: Literal["RunSucceeded"] = "RunSucceeded"
    outputs: dict[str, Json]


class RunFailed(Ending):
    """The epoch has ended in failure.

    The scheduler commits it, and clients read it.
    """

    type: Literal["RunFailed"] = "RunFailed"
    cause: Cause


class RunCancelled(Ending):
    """The epoch has ended because the run was cancelled.

    The scheduler commits it, and clients read it.
    """

    type: Literal["RunCancelled"] = "RunCancelled"


class RunRejected(Event):
    """The submission is invalid, so nothing ran.

    The scheduler commits it, and clients read it.
    """

    type: Literal["RunRejected"] = "RunRejected"
    problems: list[Problem]
    name: str = ""
    """The pipeline's name, if that could be read."""


class Resources(Model):
    """A container's requests and limits, as Kubernetes quantities by the resource's name."""

    requests: dict[str, str] = Field(default_factory=dict)
    limits: dict[str, str] = Field(default_factory=dict)


class Facts(Model):
    """What an executor saw of a failure or a wait. The retry service draws a verdict from it."""

    stage: Stage
    reason: str
    message: str = ""
    fix: str = ""
    """Set by a check that knows how the value should have been written."""
    exit_code: int | None = None
    http_status: int | None = None
    disruption: str | None = None
    """The reason that Kubernetes gave for taking the pod away, if it gave one."""
    stopped: StopCause | None = None
    """Why the scheduler stopped the attempt, if it did. The scheduler fills this in."""
    host: str | None = None
    """The cluster node on which the attempt ran."""
    pod: str | None = None
    """For a resource, the one of its pods that these facts are about."""
    container: str | None = None
    resources: Resources | None = None
    """The requests and limits of `container`."""
    written_at: str | None = None
    """For a resource, the field of its manifest that sizes `container`, or "" if none does."""
    declared: Literal["fatal"] | None = None
    """Set if the task itself declared its failure to be fatal."""
    retry_after: float | None = None
    """The seconds after which the task itself asked to be retried."""
    traceback: str = ""
    """For a Python step that raised an exception, the frames of the user's own code."""
    log_tail: str = ""
    log_matches: list[str] = Field(default_factory=list)
    """The log patterns of retry rules that were found in the attempt's log."""


class NodeEvent(Event):
    """The base of every event about one node."""

    node_id: str
    attempt: int
    """Counts from 1 and never repeats within a run. It is 0 for a node that never ran."""


class NodeExpanded(NodeEvent):
    """A loop or a search begins. Its items then appear as the nodes `<node_id>[0]` and so on.

    The scheduler commits it, and clients read it.
    """

    type: Literal["NodeExpanded"] = "NodeExpanded"
    size: int | None = None
    """How many items a loop has. For a search it is the most trials, if there is a limit."""
    items: SkipJsonSchema[list[Json]]
    """A loop keeps these for as long as its inputs stay the same."""
    objective: SkipJsonSchema[Objective | None] = None
    """Set for a search. Its `items` are then the points that it had before a resume, if any."""


class GateReached(NodeEvent):
    """A node begins to wait for an approval or for a time. It makes no attempt.

    The scheduler commits it, and clients read it.
    """

    type: Literal["GateReached"] = "GateReached"
    waits_for: GateKind
    message: str = ""
    inputs: dict[str, Question] = Field(default_factory=dict)
    """The values that an approval asks for."""
    approvers: list[str] = Field(default_factory=list)
    """The users, groups and tokens who alone may answer. If it is empty, every approver may."""
    until: datetime | None = None
    times_out: bool = False
    """Whether the node fails at `until`. Otherwise it succeeds then."""
    identity: SkipJsonSchema[str] = ""


class GateClosed(NodeEvent):
    """The wait that a GateReached began is over. NodeFinished follows.

    The scheduler commits it, and clients read it.
    """

    type: Literal["GateClosed"] = "GateClosed"
    waits_for: GateKind
    outcome: GateOutcome
    command_id: str | None = None
    by: str = ""
    comment: str = ""
    outputs: dict[str, Json] = Field(default_factory=dict)


class NodeStarted(NodeEvent):
    """The attempt's process is running.

    An executor reports it to the scheduler, which commits it for clients to read. For a very short
    attempt the executor reports only the outcome, and the scheduler derives this event from that.
    """

    type: Literal["NodeStarted"] = "NodeStarted"
    started_at: datetime
    executor: str = ""


class NodeWaiting(NodeEvent):
    """Something keeps the attempt from starting, or from going on.

    An executor reports it to the scheduler, which commits it for clients to read. The retry service
    then decides how long the attempt may wait.
    """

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
    """Whatever else the back end needs in order to check it again. Users never see it."""
    digest: str | None = None
    """None if it could not be known. Such a dependency never counts as unchanged."""
    made_by: str = ""
    """The node of the same run that created it, as an object that is removed when the run ends."""


class AttemptEnded(NodeEvent):
    """The fields that NodeSucceeded and NodeFailed share."""

    started_at: datetime | None = None
    finished_at: datetime
    metrics: Metrics = Field(default_factory=dict)
    measures: SkipJsonSchema[Measures | None] = None
    """What a search has collected, if the attempt is part of a trial."""
    note: SkipJsonSchema[str] = ""
    """Something about how it ran, which the run shows among its notes."""
    executor: SkipJsonSchema[str] = ""
    identity: SkipJsonSchema[str] = ""
    """In a report, the identity of the request that the executor ran. It is not committed."""
    dependencies: SkipJsonSchema[list[Dependency]] = Field(default_factory=list)


class Leftover(Model):
    """A Kubernetes object that outlives its attempt, for later nodes to use."""

    path: str
    """The object's path in the Kubernetes API."""
    uid: str
    holds_data: bool
    """Such an object is kept until the run succeeds, because a resume may need its data."""


class NodeSucceeded(AttemptEnded):
    """An attempt has succeeded, or its result was found in the cache.

    An executor reports it to the scheduler, which commits it for clients to read.
    """

    type: Literal["NodeSucceeded"] = "NodeSucceeded"
    outputs: dict[str, Json]
    cached_from: str | None = None
    """The run that made these outputs, if they come from the cache."""
    leftover: SkipJsonSchema[Leftover | None] = None
    undeclared: SkipJsonSchema[dict[str, Json]] = Field(default_factory=dict)
    """What the attempt wrote besides its declared outputs."""
    origin: SkipJsonSchema[str] = ""
    """For a result from the cache, the key of the attempt that made it."""
    origin_node: SkipJsonSchema[str] = ""
    """The id of that attempt's node."""


class NodeFailed(AttemptEnded):
    """An attempt has failed. A verdict follows, unless the run is being cancelled.

    An executor reports it to the scheduler, which commits it for clients to read. The scheduler
    makes one itself if no executor is involved, for example when a node's inputs cannot be
    evaluated.
    """

    type: Literal["NodeFailed"] = "NodeFailed"
    facts: Facts
    outputs: dict[str, Json] = Field(default_factory=dict)
    """What the attempt had written, for downloading."""


class Budget(Model):
    """How many retries of one kind are used, including the one that this verdict grants."""

    spent: int
    limit: int


class FailureJudged(NodeEvent, Failure):
    """The verdict on the NodeFailed or NodeWaiting whose `seq` is `judged_seq`.

    The retry service reports it to the scheduler, which commits it for clients to read.
    """

    type: Literal["FailureJudged"] = "FailureJudged"
    judged_seq: int
    evidence: str
    """The facts behind the verdict, in one line for people."""
    budget: Budget | None = None
    retry_at: datetime | None = None
    """When the next attempt is due. Null if there will be none."""
    deadline: datetime | None = None
    """When a `wait` gives up."""
    resize: dict[str, Resources] = Field(default_factory=dict)
    """The resources that later attempts get, by container."""
    avoid_host: str | None = None
    """A cluster node that later attempts should stay away from."""


class RetryRequested(NodeEvent):
    """The backoff after `attempt` is over, so the next attempt can start.

    The scheduler commits it when it is due, and clients read it.
    """

    type: Literal["RetryRequested"] = "RetryRequested"


class NodeFinished(NodeEvent):
    """The node has ended, and gets no more attempts unless it is resumed.

    The scheduler commits it, and clients read it.
    """

    type: Literal["NodeFinished"] = "NodeFinished"
    state: NodeOutcome
    outputs: dict[str, Json] = Field(default_factory=dict)
    reason: str = ""
    kept: bool = False
    """Whether the result is kept from before a resume."""
    tolerated: bool = False
    """Whether the pipeline allows this node to fail."""
    trial: Trial | None = None


COMMANDS: Final = (
    RunSubmitted,
    RunCancelRequested,
    RunRetryRequested,
    RunDeleteRequested,
    ApprovalAnswered,
)
EPOCH_ENDS: Final = (RunSucceeded, RunFailed, RunCancelled, RunRejected)
PUBLIC_EVENTS: Final = (
    RunSubmitted,
    RunStarted,
    RunResumed,
    NodesResumed,
    *EPOCH_ENDS,
    NodeExpanded,
    GateReached,
    GateClosed,
    NodeStarted,
    NodeWaiting,
    NodeSucceeded,
    NodeFailed,
    FailureJudged,
    RetryRequested,
    NodeFinished,
)

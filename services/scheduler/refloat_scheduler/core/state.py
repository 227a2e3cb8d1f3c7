"""The scheduler's state of one run. It is a function of the run's journal and of nothing else.

A `RunState` has a root `Frame`, a frame has a `NodeState` for each of its nodes, and a group, a
loop or a search has a frame inside it in turn. The state lives only in memory, so its fields can
change freely between releases.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, Literal, NamedTuple

from refloat.common.model import Json
from refloat.plan.codebase import FileIndex
from refloat.plan.identity import IdentityHasher
from refloat.plan.model import Graph, NodeSpec, Plan, RetryPolicy, Runnable
from refloat.plan.search import LARGEST_PAGE, Measures, Study, Trial, in_pages
from refloat.protocol.events import (
    Cause,
    Dependency,
    Event,
    Facts,
    GateReached,
    Leftover,
    Metrics,
    NodeEvent,
    NodeOutcome,
    Resources,
    RunSubmitted,
    StopCause,
)
from refloat.protocol.internal import GraphWanted, PoolWanted, SearchEnded, TrialsWanted
from refloat.runs.models import ListedRun
from refloat_scheduler.core.transitions import Phase

RUN_LIMIT: Final = "$deadline"
"""The key under which a missed deadline or another limit is stored among the root's causes."""
OMITTED: Final = "what it depends on did not happen"
FAILED_FAST: Final = "another task had failed"


class Ordering(NamedTuple):
    """Which side effects a node may read. See `ordering`."""

    follows: tuple[str, ...] = ()
    """The names of the upstream nodes whose side effects it may read."""
    shares_files: bool = False
    """Whether it uses shared files, and so may read what any earlier node wrote, however far back.
    """


class GeneratedGraph(NamedTuple):
    """What the compiler made of the inputs of a `pipeline_from`."""

    inputs: str
    """A digest of those inputs."""
    entry: str
    params: dict[str, Json]


class Alarm(NamedTuple):
    """A message that the run sends itself when `due` has come. See `timers`."""

    due: datetime
    seq: int
    """That of the event which set it. It orders alarms that have the same time."""
    kind: type[Event]
    fields: dict[str, Json]


@dataclass(slots=True)
class SearchState:
    study: Study
    trials: dict[int, Trial] = field(default_factory=dict)
    """The trials that have ended, by number."""
    pages: list[str] = field(default_factory=list)
    """The first of those in pages, so that no request to the tuner has to write them again."""
    curves: dict[int, list[float | None]] = field(default_factory=dict)
    """The objective's reported values for each trial that succeeded, for early stopping."""
    rungs: dict[int, dict[int, float]] = field(default_factory=dict)
    """For successive halving, each trial's loss by its number, after each number of reports."""
    parents: dict[int, int | None] = field(default_factory=dict)
    """With `pbt`, the number of each trial's parent."""
    best: Trial | None = None
    failures: int = 0
    spare: list[dict[str, Json]] = field(default_factory=list)
    """The points that the tuner has made ahead."""
    wanted: TrialsWanted | None = None
    """The request that the tuner has not answered yet."""
    exhausted: bool = False
    """Whether the tuner has nothing more to propose until another trial has ended."""
    shared_failure: Cause | None = None
    """A failure that every further trial would meet too, and which therefore ends the search."""
    needs_end_check: bool = False
    """Whether something has happened that may end the search."""
    end: SearchEnded | None = None

    def record(self, trial: Trial) -> None:
        """Note that a trial has ended."""
        self.forget(trial.number)
        self.trials[trial.number], objective = trial, self.study.objective
        page = range(len(self.pages) * LARGEST_PAGE, (len(self.pages) + 1) * LARGEST_PAGE)
        if all(number in self.trials for number in reversed(page)):
            self.pages += in_pages([self.trials[number] for number in page])
        self.failures += trial.state == "failed"
        if trial.state == "succeeded" and objective.losses(trial):
            rivals = trial, self.best or trial
            self.best = min(rivals, key=lambda each: (objective.losses(each) or [], each.number))

    def forget(self, number: int) -> None:
        self.trials.pop(number, None)
        del self.pages[number // LARGEST_PAGE :]

    def reopened(self) -> "SearchState":
        """Its state for a resume, once the trials that are to run again have been taken out."""
        search = SearchState(self.study, curves=self.curves, rungs=self.rungs, parents=self.parents)
        search.needs_end_check = True
        for trial in self.trials.values():
            search.record(trial)
        return search


@dataclass(slots=True, eq=False)
class Frame:
    """The nodes of one open group, loop or search, and the scope that their terms read."""

    owner: "NodeState | None"
    """The node that this frame is inside. It is None at the top of the run."""
    scope: dict[str, Json]
    limit: int | None
    """How many of its nodes may be active at once."""
    graph: Graph | None = None
    """The group's graph. It is None for a loop or a search."""
    items: list[Json] = field(default_factory=list)
    """A loop's items. Each gets its node only when its turn is near, so `len(nodes)` is the next.
    """
    search: SearchState | None = None
    nodes: dict[str, "NodeState"] = field(default_factory=dict)
    unfinished: int = 0
    waiting: int = 0
    """How many attempts inside it, at any depth, are waiting to start."""
    active: set[str] = field(default_factory=set)
    """The names of the nodes that have been admitted and have not finished."""
    queued: "OrderedDict[str, NodeState]" = field(default_factory=OrderedDict)
    causes: dict[str, Cause] = field(default_factory=dict)
    """The failures that fail this frame, by the node's name, in the order in which they happened.
    """
    cancelled: set[str] = field(default_factory=set)
    failures: dict[str, Cause] = field(default_factory=dict)
    """With `start_nothing`, the failures of its nodes and of their items, by node id."""
    failures_allowed: int = 0
    """How many of a loop's items may fail."""
    after_failure: Literal["go_on", "start_nothing", "cancel"] = "go_on"

    @property
    def cause(self) -> Cause | None:
        has_failed = len(self.causes) > self.failures_allowed
        return next(iter(self.causes.values())) if has_failed else None

    @property
    def has_given_up(self) -> bool:
        """Whether it has failed, and therefore cancels what is left of it."""
        return self.after_failure == "cancel" and len(self.causes) > self.failures_allowed

    @property
    def was_stopped(self) -> bool:
        """Whether a cancel or a deadline kept some of its nodes from ending by themselves."""
        if self.search:
            return self.search.end is None
        if self.has_given_up:
            return False
        return bool(self.cancelled) or len(self.nodes) < len(self.items)

    def walk(self) -> Iterator["NodeState"]:
        """Yield its nodes and all inside them, each before those that it contains."""
        pending = list(reversed(self.nodes.values()))
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.inner.nodes.values()) if node.inner else ()


@dataclass(slots=True)
class AttemptState:
    """A node's latest attempt."""

    number: int = 0
    identity: str = ""
    started: bool = False
    stop: StopCause | None = None
    """Why the scheduler has asked for the attempt to be stopped, if it has."""
    waiting: Facts | None = None
    """What holds the attempt up at present."""
    observed_at: datetime | None = None
    """The time of the newest report about waiting, by which a late, older one is recognised."""
    unjudged_seq: int | None = None
    """The seq of the NodeFailed or NodeWaiting that awaits a verdict. Other verdicts are stale."""
    wait_rule: str | None = None
    deadlines: dict[str, datetime] = field(default_factory=dict)
    """When waiting ends, by rule. A grace period counts from the first time that its rule matched.
    """
    reset_seq: int = 0
    """The seq at which `deadlines` was last cleared. The alarms that were set before are void."""
    resumed_seq: int = 0
    """The seq at which a suspension last ended, and from which the timeout counts anew."""
    exit_code: int | None = None
    dependencies: tuple[Dependency, ...] = ()
    written: dict[str, Json] | None = None
    """The outputs that the attempt had written when it failed, if later nodes may read those."""
    measures: Measures | None = None
    metrics: Metrics | None = None
    objective_values: dict[int, float | None] = field(default_factory=dict)
    """The objective's values that the running attempt has reported, by their number."""

    @property
    def is_suspended(self) -> bool:
        """Whether the attempt's work is held back, as by a queue that has preempted it."""
        reason = self.waiting and self.waiting.reason
        return reason == "Suspended" or (reason == "SchedulingGated" and not self.started)


@dataclass(slots=True)
class Result:
    """The outcome of a node's last attempt, which a resume may keep."""

    identity: str
    seq: int
    outputs: dict[str, Json]
    cause: Cause | None = None
    measures: Measures | None = None
    stopped: bool = False
    """Whether the attempt ended because its trial was stopped early."""
    origin: str = ""
    """The key of the attempt that made the result. For a cached one, that is in another run."""
    dependencies: tuple[Dependency, ...] = ()
    files: str | None = None
    """The digest of the task's bundle, so that a forecast can name the files that changed."""
    code: str | None = None
    """The same for the code of a Python step."""
    metrics: Metrics | None = None


@dataclass(slots=True)
class History:
    """What is remembered under a node's id. It survives when a revision builds the graph anew."""

    attempt: AttemptState = field(default_factory=AttemptState)
    result: Result | None = None
    ran_at: int = 0
    """The seq at which an attempt of the node, or of a node inside it, last started or ended."""
    outcome: NodeOutcome | None = None
    outcome_at: int = 0
    """The seq since which the node has had that outcome."""
    removed: Result | None = None
    """The node's last result, if that was a leftover which was removed when the run ended."""
    outdated: str = ""
    """Why a resume dropped the node's result. It is cleared when there is a new one."""
    sizes: dict[str, Resources] = field(default_factory=dict)
    """The memory and disk that its containers have grown to after running out, by container."""
    avoid_hosts: tuple[str, ...] = ()
    resume_action: Literal["keep", "discard"] | None = None
    """What a resume said to do with the result, whatever its identity. A new result clears it."""
    points: tuple[str, list[Json]] | None = None
    """For a search, the digest of its space and the points that were proposed in that space."""
    generated: GeneratedGraph | None = None
    """A revision clears it, because the same source may then stand for other code."""


@dataclass(slots=True, eq=False)
class NodeState:
    """A node in the present graph. `spec` is its definition in the plan."""

    id: str
    name: str
    spec: NodeSpec
    frame: Frame = field(repr=False)
    history: History
    policy: RetryPolicy
    timeout: float | None
    final: bool
    """Whether it is a `finally` task or inside one, and so runs even when the run is halted."""
    tolerated: bool
    """Whether the run can succeed although this node fails."""
    depth: int
    trial: "NodeState | None" = field(default=None, repr=False)
    """The trial that this node is, or is inside."""
    parent: "NodeState | None" = field(default=None, repr=False)
    """The trial from whose checkpoint this one goes on, and which it therefore comes after."""
    stopping: Literal["early", "unneeded"] | None = None
    """Set on a trial that is being stopped: for poor metrics, or because its search has ended."""
    stop_reason: str = ""
    trials_succeeded_before: int = 0
    """How many trials had succeeded when this one began. Katib's stopping rule compares with those.
    """
    first_at: datetime | None = None
    """When the node first began in this epoch. A retry policy's `within` counts from then."""
    omitted: bool = False
    """Whether it was skipped because its `requires` did not hold, which Argo calls Omitted."""
    inner: Frame | None = field(default=None, repr=False)
    """The frame of a group, a loop or a search, once that has been opened."""
    wanted: GraphWanted | None = None
    """The latest request for its graph."""
    gate: GateReached | None = None
    """What it waits for, while it is at a gate."""
    dependants: list["NodeState"] = field(default_factory=list, repr=False)
    phase: Phase = Phase.BLOCKED
    unfinished_upstream: int = 0
    """How many of the nodes that it comes after have not finished."""
    min_result_seq: int = 0
    """A result from this seq or earlier cannot be kept. Since then, a node that this one follows
    has run again, or has changed the outcome that this one reacts to.
    """
    upstream_ran_at: int = 0
    """The latest `ran_at` of all the nodes before this one, however far back."""
    effects: str = ""
    """The stored answer of `ordering._effects_of`."""
    user_spent: int = 0
    system_spent: int = 0
    outcome: NodeOutcome | None = None
    outputs: dict[str, Json] = field(default_factory=dict)
    reason: str = ""
    cause: Cause | None = None
    """Why the node failed, or the upstream failure for which it was skipped."""
    blocked: bool = False
    """Whether it was skipped because of another node's outcome, and not by its own condition."""

    @property
    def attempt(self) -> AttemptState:
        return self.history.attempt

    @property
    def graph_frame(self) -> Frame:
        """The frame of the graph that the node is in, also if it is an item of a loop there."""
        frame = self.frame
        while frame.graph is None and frame.owner:
            frame = frame.owner.frame
        return frame

    @property
    def passed(self) -> bool:
        """Whether the node has ended in a way that lets its dependants run."""
        if self.outcome == "failed":
            verdicts = self.spec.allowed_verdicts
            return self.spec.allow_failure and (
                not verdicts or (self.cause and self.cause.verdict) in verdicts
            )
        return self.outcome in ("succeeded", "skipped") and not self.blocked


@dataclass(slots=True)
class RunState:
    summary: ListedRun
    submission: RunSubmitted | None = None
    """The submission as it was first made."""
    revised: RunSubmitted | None = None
    """The submission with the changes that resumes have made to it."""
    commands: dict[str, int] = field(default_factory=dict)
    command_types: dict[str, str] = field(default_factory=dict)
    """The epoch in which each command took effect, by command id. A repeat is recognised by this.
    """
    plan: Plan | None = None
    graphs: dict[str, Graph] = field(default_factory=dict)
    """Those of the plan, and those that were compiled while the run went on."""
    codebase: FileIndex | None = None
    params: dict[str, Json] = field(default_factory=dict)
    cache: bool = True
    reuse: bool = False
    deleted: bool = False
    root: Frame | None = None
    nodes: dict[str, NodeState] = field(default_factory=dict)
    """The latest node of each id, including those that a resume has taken out of the graph."""
    halt: Literal["cancel", "limit"] | None = None
    """Why the run is being stopped, if it is. The deadline counts as a limit."""
    halt_finals: bool = False
    """Whether `finally` tasks are stopped too, as they are after a second cancel."""
    any_gave_up: bool = False
    """Whether any frame ever has. Until then, `halts` need not look at the frames around a node."""
    nodes_created: int = 0
    """In this epoch."""
    deep_groups: int = 0
    """How many nodes are open below the depth `limits.DEEP`."""
    checks_transitions: bool = True
    """Whether the event that is being applied must obey the table of transitions."""
    unbounded: bool = False
    """Set for a forecast, which ignores limits on parallelism to reach every node that can start.
    """
    hashers: dict[int, IdentityHasher] = field(default_factory=dict)
    orderings: dict[int, Ordering] = field(default_factory=dict)
    replicates: dict[str, dict[str, int]] = field(default_factory=dict)
    """Numbers the cached nodes that have the same identity. The number goes into the cache key, so
    that tasks which are repeated on purpose do not all get one result.
    """
    bundles: dict[str, dict[str, str]] = field(default_factory=dict)
    """The file lists of every plan that the run has had, by the bundle's digest."""
    dependencies: dict[tuple[Dependency, ...], tuple[Dependency, ...]] = field(default_factory=dict)
    """One copy of each distinct list of dependencies, which a loop's items share to save memory."""

    # The agenda. Each is a set that keeps its order, so that replay decides as the first run did.
    ending: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    to_stop: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    ready: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    searches: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    attempting: set[str] = field(default_factory=set)
    unstarted: set[str] = field(default_factory=set)
    waiting: set[str] = field(default_factory=set)
    """The attempts that have not started because something holds them up. See `window`."""
    paused: dict[Frame, OrderedDict[str, NodeState]] = field(default_factory=dict)
    """The ready items that were taken out of `ready`, because too many in their loop wait."""
    granted: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    """The ready nodes that hold their pools. They go first, because other runs wait for them."""
    pool_users: dict[str, PoolWanted] = field(default_factory=dict)
    """The nodes that hold pools or wait for them, in the order in which they asked."""
    challenge: PoolWanted | None = None
    """The pools that the run itself holds until it ends. See `challenges`."""
    challenged_at: datetime | None = None
    """When it last got those, in any epoch."""
    uses_pools: bool = False
    """Whether any node ever has, so that the ledger may know of the run."""
    alarms: list[Alarm] = field(default_factory=list)
    """A heap."""
    requests: dict[str, dict[str, NodeEvent]] = field(default_factory=dict)
    """The latest events that called for work in each node's present phase, by node and type.

    The reconciler makes lost work again from these.
    """
    leftovers: dict[str, Leftover] = field(default_factory=dict)
    """The objects to remove when the run ends, by the id of the node that created them."""
    removing: set[str] = field(default_factory=set)

    @classmethod
    def empty(cls, run_id: str) -> "RunState":
        return cls(ListedRun(run_id=run_id))

    @property
    def is_dormant(self) -> bool:
        """Whether it waits for no service, but only for a time, a person or a pool."""
        return self.root is not None and not self.requests

    def halts(self, node: NodeState) -> bool:
        """Whether this node is to be stopped, because its run, its trial or a frame is."""
        if self.halt is not None and (self.halt_finals or not node.final):
            return True
        around = node if node.trial or self.any_gave_up else None
        while around and not around.stopping and around.spec.trigger != "always":
            if around.frame.has_given_up:
                return True
            around = around.frame.owner
        return bool(around and around.stopping)

    def hasher(self, body: Runnable) -> IdentityHasher:
        if id(body) not in self.hashers:
            self.hashers[id(body)] = IdentityHasher(body, self.codebase)
        return self.hashers[id(body)]

"""A run's state: a function of its journal and of nothing else."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final, Literal, NamedTuple

from refloat.common.model import Json
from refloat.plan.identity import IdentityHasher
from refloat.plan.model import Graph, NodeSpec, Plan, RetryPolicy, Runnable
from refloat.plan.search import Measures, Study, Trial
from refloat.protocol.events import (
    Cause,
    Dependency,
    Facts,
    Leftover,
    NodeOutcome,
    Resources,
    RunSubmitted,
    StopCause,
)
from refloat.protocol.internal import SearchEnded, TrialsWanted
from refloat.runs.models import RunSummary
from refloat_scheduler.core.transitions import Phase

DEADLINE: Final = "$deadline"
"""The name under which the deadline stands among the causes of the root frame."""
OMITTED: Final = "what it depends on did not happen"


class Ordering(NamedTuple):
    follows: tuple[str, ...] = ()
    """The siblings whose side effects a node may read."""
    shares_files: bool = False
    """Whether it may also read those of all that come before these."""


@dataclass(slots=True)
class SearchState:
    study: Study
    trials: dict[int, Trial] = field(default_factory=dict)
    """Those that have ended."""
    curves: dict[int, list[float]] = field(default_factory=dict)
    wanted: TrialsWanted | None = None
    """The question that the tuner has not answered yet."""
    exhausted: bool = False
    """Whether the tuner has no more to propose until another trial has ended."""
    shared_failure: Cause | None = None
    needs_end_check: bool = False
    """Whether something has happened that may end it."""
    end: SearchEnded | None = None


@dataclass(slots=True, eq=False)
class Frame:
    """One use of a graph, or one expansion of a loop: its nodes, and the scope that they read."""

    owner: "NodeState | None"
    scope: dict[str, Json]
    limit: int | None
    graph: Graph | None = None
    items: list[Json] = field(default_factory=list)
    """A loop's. Each gets its node only when its turn is near, so `nodes` is the cursor."""
    search: SearchState | None = None
    nodes: dict[str, "NodeState"] = field(default_factory=dict)
    unfinished: int = 0
    active: set[str] = field(default_factory=set)
    queued: "OrderedDict[str, NodeState]" = field(default_factory=OrderedDict)
    causes: dict[str, Cause] = field(default_factory=dict)
    """Of the failures that are not allowed, by node, the first one first."""
    cancelled: set[str] = field(default_factory=set)

    @property
    def cause(self) -> Cause | None:
        return next(iter(self.causes.values()), None)

    @property
    def cut_short(self) -> bool:
        if self.search:
            return self.search.end is None
        return bool(self.cancelled) or len(self.nodes) < len(self.items)

    def walk(self) -> Iterator["NodeState"]:
        """Its nodes and all inside them."""
        pending = list(reversed(self.nodes.values()))
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.inner.nodes.values()) if node.inner else ()


@dataclass(slots=True)
class AttemptState:
    number: int = 0
    identity: str = ""
    started: bool = False
    stop: StopCause | None = None
    waiting: Facts | None = None
    observed_at: datetime | None = None
    """Of the newest report about waiting, so that an older one is known when it comes late."""
    unjudged_seq: int | None = None
    wait_rule: str | None = None
    deadlines: dict[str, datetime] = field(default_factory=dict)
    """By rule. A grace period counts from the first time its trouble was seen."""
    exit_code: int | None = None
    dependencies: tuple[Dependency, ...] = ()
    written: dict[str, Json] | None = None
    """What it had written when it failed, if later nodes may read that."""
    measures: Measures | None = None
    reports: dict[int, float] = field(default_factory=dict)
    """Of the objective while it runs, by their number."""


@dataclass(slots=True)
class Result:
    """What a node's attempts came to, and for which identity."""

    identity: str
    seq: int
    outputs: dict[str, Json]
    cause: Cause | None = None
    measures: Measures | None = None
    stopped: bool = False
    """Whether its trial was stopped early."""
    origin: str = ""
    """The key of the attempt that made it, here or in the run that the cache had it from."""
    dependencies: tuple[Dependency, ...] = ()
    files: str | None = None


@dataclass(slots=True)
class History:
    """What is known of a node's id. It outlives the node when a retry makes the graph anew."""

    attempt: AttemptState = field(default_factory=AttemptState)
    result: Result | None = None
    ran_at: int = 0
    """The `seq` at which an attempt of it, or of anything in it, last ended."""
    outcome: NodeOutcome | None = None
    outcome_at: int = 0
    """The `seq` since which it has had that outcome."""
    removed: Result | None = None
    """Its last result, if that was an object which was removed when the run ended."""
    outdated: str = ""
    """Why a retry dropped its result, until it has a new one."""
    sizes: dict[str, Resources] = field(default_factory=dict)
    avoid_hosts: tuple[str, ...] = ()
    order: Literal["keep", "discard"] | None = None
    """What a retry said of its result, until that is done."""
    points: tuple[str, list[Json]] | None = None
    """A search's, with the digest of what they were proposed for."""


@dataclass(slots=True, eq=False)
class NodeState:
    id: str
    name: str
    spec: NodeSpec
    frame: Frame = field(repr=False)
    history: History
    policy: RetryPolicy
    timeout: float | None
    final: bool
    """Whether it, or something around it, runs even when the run is halted."""
    tolerated: bool
    """Whether it, or something around it, may fail."""
    depth: int
    trial: "NodeState | None" = field(default=None, repr=False)
    """The trial that it is, or is in."""
    stopping: Literal["early", "unneeded"] | None = None
    """Why this trial is being stopped."""
    stop_reason: str = ""
    rivals: int = 0
    """How many trials had succeeded when this trial was made."""
    first_at: datetime | None = None
    omitted: bool = False
    inner: Frame | None = field(default=None, repr=False)
    dependants: list["NodeState"] = field(default_factory=list, repr=False)
    phase: Phase = Phase.BLOCKED
    awaited: int = 0
    """How many of the nodes that it comes after have not ended."""
    min_result_seq: int = 0
    """A result from before this `seq` cannot be kept: a node that it follows has run since."""
    upstream_ran_at: int = 0
    """The latest `ran_at` of all the nodes before it, however far."""
    effects: str = ""
    user_spent: int = 0
    system_spent: int = 0
    outcome: NodeOutcome | None = None
    outputs: dict[str, Json] = field(default_factory=dict)
    reason: str = ""
    cause: Cause | None = None
    """Why it failed, or the failure for which it was skipped."""
    blocked: bool = False
    """Whether it was skipped for what became of another node, and not by its own condition."""

    @property
    def attempt(self) -> AttemptState:
        return self.history.attempt

    @property
    def passed(self) -> bool:
        """Whether it has ended in a way that lets its dependants run."""
        if self.outcome == "failed":
            verdicts = self.spec.allowed_verdicts
            return self.spec.allow_failure and (
                not verdicts or (self.cause and self.cause.verdict) in verdicts
            )
        return self.outcome in ("succeeded", "skipped") and not self.blocked


@dataclass(slots=True)
class RunState:
    summary: RunSummary
    submission: RunSubmitted | None = None
    """As it was first submitted, and `revised` as it is now."""
    revised: RunSubmitted | None = None
    commands: dict[str, int] = field(default_factory=dict)
    """The epoch in which each command took effect, by its id."""
    plan: Plan | None = None
    params: dict[str, Json] = field(default_factory=dict)
    cache: bool = True
    deleted: bool = False
    root: Frame | None = None
    nodes: dict[str, NodeState] = field(default_factory=dict)
    """The latest node of each id, including those that a retry has left behind."""
    halt: Literal["cancel", "deadline"] | None = None
    halt_finals: bool = False
    unbounded: bool = False
    """For a forecast, which must reach every node that can start."""
    hashers: dict[int, IdentityHasher] = field(default_factory=dict)
    orderings: dict[int, Ordering] = field(default_factory=dict)
    twins: dict[str, dict[str, int]] = field(default_factory=dict)
    """A number for each cached node among those of its identity, so that replicates stay apart."""
    bundles: dict[str, dict[str, str]] = field(default_factory=dict)
    """Those of every plan that the run has had."""
    dependencies: dict[tuple[Dependency, ...], tuple[Dependency, ...]] = field(default_factory=dict)
    """One copy of each distinct list, which the items of a loop then share."""

    # The agenda. Each is a set that keeps its order, so that replay decides as the first run did.
    ending: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    to_stop: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    ready: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    searches: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    attempting: set[str] = field(default_factory=set)
    unstarted: set[str] = field(default_factory=set)
    leftovers: dict[str, Leftover] = field(default_factory=dict)
    removing: set[str] = field(default_factory=set)

    @classmethod
    def empty(cls, run_id: str) -> "RunState":
        return cls(RunSummary(run_id=run_id))

    def halts(self, node: NodeState) -> bool:
        if self.halt is not None and (self.halt_finals or not node.final):
            return True
        around = node if node.trial else None
        while around and not around.stopping and around.spec.trigger != "always":
            around = around.frame.owner
        return bool(around and around.stopping)

    def hasher(self, body: Runnable) -> IdentityHasher:
        if id(body) not in self.hashers:
            self.hashers[id(body)] = IdentityHasher(body)
        return self.hashers[id(body)]

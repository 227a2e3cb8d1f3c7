"""A run's state: a function of its journal and of nothing else."""

from collections import OrderedDict
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto

from refloat.events import Cause, Facts, Leftover, NodeOutcome, Resources, RunSubmitted, StopCause
from refloat.model import Json
from refloat.plan import Graph, Node, Plan
from refloat.results import RunSummary


class Step(Enum):
    """Where a node is in its life."""

    BLOCKED = auto()
    """Something that it comes after has not ended."""
    READY = auto()
    """Its next attempt is scheduled as soon as the window has room."""
    ATTEMPTING = auto()
    JUDGING = auto()
    BACKING_OFF = auto()
    ENDING = auto()
    """Its outcome is known, and NodeFinished is next."""
    FINISHED = auto()


@dataclass(slots=True)
class Frame:
    """One use of a graph: its nodes, and the scope that their inputs read."""

    graph: Graph
    scope: dict[str, Json]
    nodes: dict[str, "NodeState"] = field(default_factory=dict)
    unfinished: int = 0


@dataclass(slots=True)
class AttemptState:
    number: int = 0
    started: bool = False
    stop: StopCause | None = None
    waiting: Facts | None = None
    observed_at: datetime | None = None
    """Of the newest report about waiting, so that an older one is known when it comes late."""
    unjudged_seq: int | None = None
    wait_rule: str | None = None
    deadlines: dict[str, datetime] = field(default_factory=dict)
    """By rule. A grace period counts from the first time its trouble was seen."""


@dataclass(slots=True, eq=False)
class NodeState:
    id: str
    name: str
    spec: Node
    frame: Frame = field(repr=False)
    dependants: list["NodeState"] = field(default_factory=list, repr=False)
    step: Step = Step.BLOCKED
    awaited: int = 0
    """How many of the nodes that it comes after have not ended."""
    blocker: str | None = None
    """The failed node that keeps it from running."""
    attempt: AttemptState = field(default_factory=AttemptState)
    user_spent: int = 0
    system_spent: int = 0
    outcome: NodeOutcome | None = None
    outputs: dict[str, Json] = field(default_factory=dict)
    reason: str = ""
    identity: str = ""
    sizes: dict[str, Resources] = field(default_factory=dict)
    avoid_hosts: tuple[str, ...] = ()
    leftover: Leftover | None = None


@dataclass(slots=True)
class RunState:
    summary: RunSummary
    submission: RunSubmitted | None = None
    commands: dict[str, int] = field(default_factory=dict)
    """The epoch in which each command took effect, by its id."""
    plan: Plan | None = None
    params: dict[str, Json] = field(default_factory=dict)
    root: Frame | None = None
    nodes: dict[str, NodeState] = field(default_factory=dict)
    cancelling: bool = False
    cause: Cause | None = None

    # The agenda. Each is a set that keeps its order, so that replay decides as the first run did.
    ending: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    to_stop: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    ready: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    unstarted: set[str] = field(default_factory=set)
    with_leftovers: dict[str, NodeState] = field(default_factory=dict)
    removing: set[str] = field(default_factory=set)

    @classmethod
    def empty(cls, run_id: str) -> "RunState":
        return cls(RunSummary(run_id=run_id))

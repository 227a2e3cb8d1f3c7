"""The models of a run that users see: `Run`, its `Node`s and their `Attempt`s.

They are public. The Python clients return them, and the HTTP API and `--json` send them as JSON, so
the names of their fields must not change. `projection.py` fills them in from a run's events.
"""

import reprlib
from collections import Counter
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from typing import Final, Literal, TypeAlias

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from refloat.common.errors import Refused
from refloat.common.model import Json, Model
from refloat.common.problems import Problem, quote, suggest
from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.gates import Question
from refloat.plan.model import BackendName
from refloat.plan.search import Objective, Trial
from refloat.protocol.endings import RunOfPipeline
from refloat.protocol.events import (
    Budget,
    Cause,
    Facts,
    Failure,
    GateKind,
    Git,
    Metrics,
    NodeOutcome,
    Triggered,
)
from refloat.runs.notebook_table import as_html

__all__ = ["Attempt", "Failure", "Node", "Run", "RunStateName", "RunSummary"]

RunStateName: TypeAlias = Literal[
    "pending", "running", "succeeded", "failed", "cancelled", "rejected"
]
NodeStateName: TypeAlias = Literal["pending", "waiting", "running", NodeOutcome]
UNFINISHED: Final = ("pending", "waiting", "running")


class Attempt(Model):
    """One try at a node. `started_at` is None if its process never started."""

    number: int
    started_at: datetime | None = None
    finished_at: datetime | None = None
    executor: str | None = None
    facts: Facts | None = None
    failure: Failure | None = None
    evidence: str = ""
    budget: Budget | None = None
    outputs: dict[str, Json] = Field(default_factory=dict)
    """What it wrote that is not the node's result.

    That is so if the attempt failed, if a resume reopened the node, or if no output names it.
    """


class Approval(Model):
    """What an approval asks, and once it has been answered, who did that."""

    message: str
    inputs: dict[str, Question]
    approvers: list[str] = Field(default_factory=list)
    """The users, groups and tokens who alone may answer. If it is empty, every approver may."""
    approved: bool | None = None
    by: str | None = None
    comment: str = ""
    answered_at: datetime | None = None


class Node(Model):
    """A task as it occurs in a run.

    `reason` says why the node is waiting, was skipped or failed. While it waits, `until` is when
    its next attempt is due or when the wait gives up.
    """

    id: str
    state: NodeStateName = "pending"
    outputs: dict[str, Json] = Field(default_factory=dict)
    metrics: Metrics = Field(default_factory=dict)
    """What the attempt that gave its outcome reported last."""
    attempts: list[Attempt] = Field(default_factory=list)
    reason: str = ""
    until: datetime | None = None
    wait: Failure | None = None
    """The `wait` verdict on whatever keeps its attempt from starting or going on."""
    waits_for: GateKind | Literal["pool"] | None = None
    """Set while it waits with no attempt, and is not backing off."""
    approval: Approval | None = None
    parent: str | None = None
    """The id of the group, loop or search that contains it."""
    items: int | None = None
    """For a loop or a search, how many items or trials it has."""
    objective: Objective | None = None
    """For a search, the metric that it optimises."""
    trial: Trial | None = None
    """For a trial of a search, its parameters and metrics."""
    cached_from: str | None = None
    """The id of the run that made its result, if that came from the cache."""
    kept: bool = False
    """Whether a resume took its result from earlier in this run."""
    tolerated: bool = False
    """Whether its failure is allowed, and so does not fail the run."""


class RunSummary(RunOfPipeline):
    """A run without its nodes. `seq` is the number of the last event that it reflects."""

    run_id: str
    run_uid: str = ""
    project: str = DEFAULT_PROJECT
    submitted_by: str = ""
    """For a run that a trigger started, whoever deployed its pipeline."""
    state: RunStateName = "pending"
    backend: BackendName = "process"
    epoch: int = 0
    seq: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    metrics: Metrics = Field(default_factory=dict)
    """Once it has ended: its outputs that are numbers, and its nodes' metrics as `node.name`."""
    git: Git | None = None
    trigger: Triggered | None = None
    priority: int = 0
    approvals: int = 0
    """How many of its nodes are waiting for approval."""
    cancelling: bool = False
    """Whether it has been cancelled, and has not ended yet."""
    traceparent: str | None = None
    """The span of whoever submitted the run, or last resumed it."""
    started_at: datetime | None = None
    resumed_at: datetime | None = None
    """When the present epoch began, unless it is the first."""
    finished_at: datetime | None = None

    @property
    def finished(self) -> bool:
        return self.state not in ("pending", "running")


class ListedRun(RunSummary):
    """A run as the index and the list of runs have it."""

    params: dict[str, Json] = Field(default_factory=dict)
    """Those of its parameters that are short."""
    cause: Cause | None = None
    """Why it failed, or the first problem for which it was rejected. Its texts may be cut."""
    labelled_at: datetime | None = None
    """When it last ended with other labels than it had before."""
    past_labels: SkipJsonSchema[list[tuple[datetime, dict[str, str]]]] = Field(default_factory=list)
    """The last few sets of labels that a retry has replaced, each with its `labelled_at`."""
    wins: SkipJsonSchema[list[tuple[datetime, dict[str, str]]]] = Field(default_factory=list)
    """The `wins` of all its epochs, with only the last for each champion."""


class Run(RunSummary):
    """Everything known about a run."""

    params: dict[str, Json] = Field(default_factory=dict)
    outputs: dict[str, Json] = Field(default_factory=dict)
    cause: Cause | None = None
    problems: list[Problem] = Field(default_factory=list)
    notes: list[Problem] = Field(default_factory=list)
    """What the compiler had to say that is only information."""
    nodes: list[Node] = Field(default_factory=list)

    def __repr__(self) -> str:
        """Short enough for a notebook or a log, however many nodes the run has."""
        states = Counter(node.state for node in self.nodes)
        nodes = ", ".join(f"{number} {state}" for state, number in states.items())
        cause = f", cause={quote(self.cause.message, 200)}" if self.cause else ""
        outputs = f", outputs={reprlib.repr(self.outputs)}" if self.outputs else ""
        return f"Run({self.run_id!r}, state={self.state!r}, nodes=<{nodes or 0}>{outputs}{cause})"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return as_html(self)

    def node(self, node_id: str) -> Node:
        """The node with this id. Raises KeyError if there is none."""
        position = self._positions.get(node_id, len(self.nodes))
        if position >= len(self.nodes) or self.nodes[position].id != node_id:
            self._positions.clear()
            self._positions.update({node.id: index for index, node in enumerate(self.nodes)})
        return self.nodes[self._positions[node_id]]

    @cached_property
    def _positions(self) -> dict[str, int]:
        """Each node's index in `nodes`. `node` builds it again whenever it finds it out of date.

        It is not a pydantic private attribute, because `==` would compare that.
        """
        return {}


def find_node(run: Run, node_id: str) -> Node:
    """Like `Run.node`, but it raises Refused, with the ids that are similar."""
    try:
        return run.node(node_id)
    except KeyError:
        raise no_such_node(run.run_id, node_id, [node.id for node in run.nodes]) from None


def no_such_node(run_id: str, node_id: str, known: Collection[str]) -> Refused:
    fix = suggest(node_id, known, "nodes")
    return Refused("not_found", f"run {run_id} has no node {quote(node_id)}. {fix}")


def find_attempt(run: Run, node_id: str, number: int | None) -> Attempt:
    """The attempt with this number, or with None the last. Raises Refused, saying why not."""
    node = find_node(run, node_id)
    for attempt in reversed(node.attempts):
        if number in (None, attempt.number):
            return attempt
    if node.cached_from and not node.attempts:
        raise Refused(
            "not_found", f"{node_id} did not run; its result is from run {node.cached_from}."
        )
    if inside := [each.id for each in run.nodes if each.parent == node_id]:
        raise Refused(
            "not_found", f"{node_id} has no log of its own. Name a node in it, such as {inside[0]}"
        )
    if not node.attempts:
        raise Refused("not_found", f"{node_id} has made no attempt; it is {node.state}.")
    last = node.attempts[-1].number
    raise Refused("not_found", f"{node_id} has no attempt {number}; its last is {last}.")

"""The parts in which a run is read: an overview, pages of nodes, and pages of the list of runs.

They are plain JSON, and the HTTP API sends them as they are.
"""

import re
from datetime import UTC, datetime
from typing import Final, Literal

from pydantic import ConfigDict, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from refloat.common.model import Json, Model
from refloat.common.problems import quote
from refloat.plan.model import Task
from refloat.plan.search import Collector
from refloat.runs.models import ListedRun, Node, NodeStateName, Run, RunStateName
from refloat.runs.timeline import Span

_SORTS: Final = "`started`, `duration`, `params.NAME`, `metrics.NAME` or `labels.NAME`"


class RunOverview(Run):
    """A run, with what can be said about its nodes without listing them."""

    searches: list[str]
    counts: dict[str, int]
    """How many of its nodes are in each state."""


class GraphNode(Node):
    """A node, with its place in the graph and the timeline of its attempts."""

    kind: Literal["task", "resource", "call", "loop", "search", "gate"] = "task"
    after: list[str] = Field(default_factory=list)
    """The ids of the nodes that it waits for."""
    counts: dict[str, int] = Field(default_factory=dict)
    """How many of its direct children are in each state."""
    spans: list[Span] = Field(default_factory=list)


class AttemptOfRun(Model):
    run_id: str
    run_uid: str
    node_id: str
    attempt: int


class NodeDetail(GraphNode):
    """A node of the graph, with the inputs that it was last given."""

    inputs: dict[str, Json] = Field(default_factory=dict)
    has_inputs: SkipJsonSchema[bool] = Field(default=False, exclude=True)
    task: SkipJsonSchema[Task | None] = Field(default=None, exclude=True)
    """This and `has_inputs` are for `refloat debug`, and are no part of the public JSON."""
    collector: SkipJsonSchema[Collector | None] = Field(default=None, exclude=True)
    """If it is part of a trial, how its search reads its metrics."""
    origin: SkipJsonSchema[AttemptOfRun | None] = Field(default=None, exclude=True)
    """If its result is from the cache, the attempt that made that."""


class _Query(Model):
    # FastAPI can take a query's parameters from a model only if its schema is built already.
    model_config = ConfigDict(defer_build=False)


class NodeQuery(_Query):
    """Which nodes a page has. They come in the order of `Run.nodes`."""

    parent: str | None = Field(None, description="A group or a loop. By default the top level.")
    deep: bool = Field(False, description="List all its descendants, and not only its children.")
    attempted: bool = Field(True, description="With `deep`, only those that have had an attempt.")
    state: NodeStateName | None = None
    offset: int = Field(0, ge=0)
    limit: int = Field(200, ge=1, le=1000)


class NodePage(Model):
    nodes: list[GraphNode]
    total: int


class RunQuery(_Query):
    """Which runs a page has. Without `sort`, those that most recently changed come first."""

    state: RunStateName | None = None
    search: str = Field("", description="Part of the id or the name.")
    name: str = Field("", description="The whole name of its pipeline, stored or not.")
    label: list[str] = Field([], description="`name=value` or `name`. A run must have them all.")
    pipeline: str = Field("", description="A stored pipeline's name, or `name@3` for one version.")
    by: str = Field("", description="Who submitted it.")
    since: datetime | None = Field(
        None, description="It started then or later. The default zone is UTC."
    )
    until: datetime | None = Field(None, description="It started before then.")
    waiting: bool = Field(False, description="Only the runs that wait for an approval.")
    sort: str = Field("", description=f"{_SORTS}, with a `-` before it for the highest first.")
    limit: int = Field(50, ge=1, le=1000)
    cursor: int | None = Field(None, ge=1)

    @field_validator("since", "until")
    @classmethod
    def _with_zone(cls, time: datetime | None) -> datetime | None:
        return time.replace(tzinfo=UTC) if time and not time.tzinfo else time

    @field_validator("sort")
    @classmethod
    def _known_column(cls, sort: str) -> str:
        if sort and not re.fullmatch(r"-?(started|duration|(params|metrics|labels)\..+)", sort):
            raise ValueError(f"{quote(sort)} is not a column. Use {_SORTS}")
        return sort

    @property
    def is_filtered(self) -> bool:
        return any(value for name, value in self if name not in ("sort", "limit", "cursor"))


class RunPage(Model):
    runs: list[ListedRun]
    next: int | None
    """The `cursor` for the next page."""
    stored: int | None
    """How many runs there are, whatever was asked for. It is null if several projects have any."""
    total: int | None = None
    """How many runs pass the filters. A reader that has not looked at all of them gives null."""

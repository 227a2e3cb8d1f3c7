"""The parts in which a run is read: an overview, pages of nodes, and pages of the list of runs.

They are plain JSON, and the HTTP API sends them as they are.
"""

from typing import Literal

from pydantic import ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from refloat.common.model import Json, Model
from refloat.plan.model import Task
from refloat.runs.models import Node, NodeStateName, Run, RunStateName, RunSummary
from refloat.runs.timeline import Span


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


class NodeDetail(GraphNode):
    """A node of the graph, with the inputs that it was last given."""

    inputs: dict[str, Json] = Field(default_factory=dict)
    has_inputs: SkipJsonSchema[bool] = Field(default=False, exclude=True)
    task: SkipJsonSchema[Task | None] = Field(default=None, exclude=True)
    """This and `has_inputs` are for `refloat debug`, and are no part of the public JSON."""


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
    """Which runs a page has. Those that most recently started or ended come first."""

    state: RunStateName | None = None
    search: str = Field("", description="Part of the id or the name.")
    label: list[str] = Field([], description="`name=value` or `name`. A run must have them all.")
    pipeline: str = Field("", description="A stored pipeline's name, or `name@3` for one version.")
    waiting: bool = Field(False, description="Only the runs that wait for an approval.")
    limit: int = Field(50, ge=1, le=1000)
    cursor: int | None = Field(None, ge=1)

    def fits(self, run: RunSummary) -> bool:
        """Whether a run passes every filter but `search`."""
        version = run.pipeline or ""
        if self.pipeline and self.pipeline not in (version, version.partition("@")[0]):
            return False
        if self.state not in (None, run.state) or (self.waiting and not run.approvals):
            return False
        wanted = (each.partition("=") for each in self.label)
        return all(
            name in run.labels and (not equals or run.labels[name] == value)
            for name, equals, value in wanted
        )


class RunPage(Model):
    runs: list[RunSummary]
    next: int | None
    """The `cursor` for the next page."""
    stored: int | None
    """How many runs there are, whatever was asked for. It is null if several projects have any."""

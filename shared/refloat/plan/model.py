"""The plan: what every source format compiles to. Nothing after the compiler knows the format.

A plan is a set of named graphs. A node says when it may run and which inputs it takes from its
graph; its body says what to do with them. A body sees only its inputs, so the same body with the
same inputs computes the same thing wherever it stands.
"""

import re
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Model
from refloat.common.problems import Problem
from refloat.common.values import ValueType
from refloat.plan.search import Study
from refloat.plan.terms import Address, Term

Backend: TypeAlias = Literal["process", "kubernetes"]
OutputType: TypeAlias = ValueType | Literal["path"]


class Origin(Model):
    """Where a field was written, so that a fault found at run time can still name it."""

    path: str
    line: int | None = None
    file: str | None = None


class Manifest(Model):
    """JSON for Kubernetes, and where each of its fields was written."""

    term: Term
    path: str
    file: str | None = None
    lines: dict[str, int] = Field(default_factory=dict)
    """By field, as in `spec.containers[0].image`. The whole is the empty field."""

    def origin(self, field: str = "") -> Origin:
        if "spec" not in self.lines:  # A task's `pod` may have the fields of `spec` at its top.
            field = field.removeprefix("spec.")
        known = field
        while known and known not in self.lines:
            known = re.sub(r"[.\[]?[^.\[]*$", "", known)  # Drop the last key or index.
        return Origin(
            path=f"{self.path}.{field}".rstrip("."), line=self.lines.get(known), file=self.file
        )


class CustomRule(Model):
    """A rule of a task or of the operator. It matches when every condition that it sets holds."""

    name: str
    verdict: Literal["fatal", "system", "user"]
    exit_codes: list[int] = Field(default_factory=list)
    reasons: list[str] = Field(default_factory=list)
    message: str = ""
    log: str = ""
    grace: float | None = None
    advice: str = ""


class Growth(Model):
    factor: float
    max: str


class RetryPolicy(Model):
    limit: int = 0
    system_limit: int = 5
    backoff: float = 1
    factor: float = 2
    max_backoff: float = 3600
    jitter: float = 0
    within: float | None = None
    """No retry is due later than this after the first attempt."""
    stops_at_within: bool = False
    """Whether a retry that is still running by then is stopped."""
    rules: list[CustomRule] = Field(default_factory=list)
    growth: dict[str, Growth] = Field(default_factory=dict)
    """By the resource that ran out."""


class Secret(Model):
    name: Term
    key: str
    optional: bool = False


class Output(Model):
    """One result of a task: the file of its name in the outputs folder, unless it is reported.

    The `…_at` fields are addresses in the task's report, for tasks that write one.
    """

    type: OutputType
    many: bool = False
    """A folder, each of whose entries is a `path` of its own."""
    optional: bool = False
    verbatim: bool = False
    """Keep the final newline of a `str`."""
    value_at: Address | None = None
    metadata_at: Address | None = None
    location_at: list[Address] = Field(default_factory=list)
    """Where the report may say that a `path` was written somewhere else. The first one wins."""


class Sdk(Model):
    """A package that is installed apart, unless this version or a later one is at hand."""

    name: str
    version: str
    script: str


class Setup(Model):
    """A step that installs Python packages before the command."""

    wrapper: list[str]
    """What a container runs, with the task's command as its arguments."""
    script: str
    """The same installs alone, for a back end that keeps the environment between attempts."""
    sdk: Sdk | None = None


class Task(Model):
    """A container. Its terms read `inputs`, `outputs` (their paths), `attempt` and `env`."""

    kind: Literal["task"] = "task"
    image: Term | None = None
    command: list[Term] = Field(default_factory=list)
    args: list[Term] = Field(default_factory=list)
    """In both, a term that gives a list stands for that many arguments."""
    script: Term | None = None
    """Text for the file at `attempt.script`."""
    setup: Setup | None = None
    env: dict[str, Term] = Field(default_factory=dict)
    secrets: dict[str, Secret] = Field(default_factory=dict)
    files: str | None = None
    """The digest of the bundle that is unpacked into the working folder."""
    artifacts: list[str] = Field(default_factory=list)
    """The inputs that hold artifacts. Any other input is data, whatever it looks like."""
    outputs: dict[str, Output] = Field(default_factory=dict)
    report: str | None = None
    """The name of a JSON file among the outputs, in which the task may describe the others."""
    requests: dict[str, Term] = Field(default_factory=dict)
    limits: dict[str, Term] = Field(default_factory=dict)
    origins: dict[str, Origin] = Field(default_factory=dict)
    """By field: `image`, `requests.<resource>` or `limits.<resource>`; "" is the task."""
    pod: Manifest | None = None
    """A strategic merge on the task's pod."""
    checkpoint_every: float | None = None
    imports: list[str] = Field(default_factory=list)
    """The artifacts to fetch even if they are in a bucket other than the store."""
    mounts: dict[str, str] = Field(default_factory=dict)
    """Inputs that a pod must find at a path of their own, by input."""
    shared_folder: str | None = None
    """A folder that a process must find, and shares with the others of its run."""
    isolated: bool = False
    """Whether it was written for a container, and so must not share the machine's folders."""
    own_paths: list[Term] = Field(default_factory=list)
    """Absolute paths that it expects to have to itself, besides those of `mounts`."""
    outputs_after_failure: bool = False
    """Whether later nodes can read what it wrote although it failed."""


class Resource(Model):
    """Any Kubernetes object. Its conditions and outputs are CEL over the object itself."""

    kind: Literal["resource"] = "resource"
    action: Literal["create", "delete"] = "create"
    manifest: Manifest
    artifacts: list[str] = Field(default_factory=list)
    container: str | None = None
    """The one in its pods that does the work."""
    stays: bool = False
    """Whether it is left for good once it has succeeded."""
    success: str | None = None
    failure: str | None = None
    outputs: dict[str, str] = Field(default_factory=dict)


Runnable: TypeAlias = Annotated[Task | Resource, Field(discriminator="kind")]
"""A body that an executor runs."""


class Call(Model):
    """Another graph, whose `params` are this node's inputs and whose outputs are this node's."""

    kind: Literal["call"] = "call"
    graph: str
    inline: bool = False
    """Whether the graph also sees all that this node sees."""
    repeats: bool = False
    """Whether the node's `retry` runs the whole graph again, and is not for the nodes in it."""


class Loop(Model):
    """A node for each item of the input `items`. It sees `item` and `index` besides."""

    kind: Literal["loop"] = "loop"
    each: "NodeSpec"
    parallelism: int | None = None
    outputs: list[str] = Field(default_factory=list)
    """Each becomes a list of the items' values, in item order."""
    flatten: list[str] = Field(default_factory=list)
    """Those of them in which an item's own list stands for its items."""
    keeps_places: bool = False
    """Whether an item that gave no value, other than by its condition, leaves null in its place."""
    skips_null: bool = False
    """Whether its items are another loop's outputs, in which null stands for no value."""


class Search(Model):
    """A loop whose items the tuner proposes. Its outputs are `best` and `trials`."""

    kind: Literal["search"] = "search"
    each: "NodeSpec"
    parallelism: int = 1
    study: Study


class Cache(Model):
    scope: str = ""
    """A result is shared only within the same scope."""
    by_identity: bool = True


class NodeSpec(Model):
    """A step of a graph. Its terms read `params`, `tasks.<sibling>`, `run` and `node`."""

    after: list[str] = Field(default_factory=list)
    """Every sibling that must end first, including those that the terms read."""
    follows: list[str] = Field(default_factory=list)
    """Those of them that the user named, and whose side effects it may therefore read."""
    trigger: Literal["succeeded", "ended", "always"] = "succeeded"
    """What must become of those for it to run. With `always` it runs even on a cancel."""
    requires: Term | None = None
    """A condition on what became of those. If it is false, the node is skipped as `omitted`."""
    when: Term | None = None
    inputs: dict[str, Term] = Field(default_factory=dict)
    strict: bool = False
    """Whether it is skipped if an input is absent."""
    allow_failure: bool = False
    allowed_verdicts: list[str] = Field(default_factory=list)
    """If there are any, only such failures are allowed."""
    retry: RetryPolicy | None = None
    timeout: float | None = None
    """If either of these two is None, that of the node around it applies."""
    interruptible: bool = False
    cache: Cache | None = None
    body: Annotated[Task | Resource | Call | Loop | Search, Field(discriminator="kind")]

    @property
    def terms(self) -> list[Term]:
        """All that it evaluates in its graph's scope."""
        own = [*self.inputs.values(), *(t for t in (self.requires, self.when) if t is not None)]
        return own + (self.body.each.terms if isinstance(self.body, Loop | Search) else [])


class Graph(Model):
    nodes: dict[str, NodeSpec]
    outputs: dict[str, Term] = Field(default_factory=dict)
    parallelism: int | None = None
    """How many of its nodes may be under way at once."""
    deciding: list[str] | None = None
    """If given, only these nodes can fail it, and a skipped node fails as those before it did."""

    @property
    def terms(self) -> list[Term]:
        return [*self.outputs.values(), *(t for node in self.nodes.values() for t in node.terms)]


class Plan(Model):
    name: str
    graphs: dict[str, Graph]
    entry: str = "main"
    deadline: float | None = None
    parallelism: int | None = None
    """How many attempts may be under way at once."""
    path_params: list[str] = Field(default_factory=list)
    """The parameters that hold artifacts. Any other is data, whatever it looks like."""
    bundles: dict[str, dict[str, str]] = Field(default_factory=dict)
    """For each bundle's digest, that of each file in it. A dry run names the changed ones."""
    notes: list[Problem] = Field(default_factory=list)
    """What the source asks for that is met in another way."""

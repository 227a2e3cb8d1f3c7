"""The plan: what every source format compiles to. Nothing after the compiler knows the format.

A plan is a set of named graphs. A node says when it may run and which inputs it takes from its
graph; its body says what to do with them. A body sees only its inputs, so the same body with the
same inputs computes the same thing wherever it stands.
"""

import re
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from refloat.model import Model
from refloat.terms import Address, Term
from refloat.values import ValueType

Backend: TypeAlias = Literal["process", "kubernetes"]
OutputType: TypeAlias = ValueType | Literal["path"]


class Origin(Model):
    """Where a field was written, so that a fault found at run time can still name it."""

    path: str
    line: int | None = None


class Manifest(Model):
    """JSON for Kubernetes, and where each of its fields was written."""

    term: Term
    path: str
    lines: dict[str, int] = Field(default_factory=dict)
    """By field, as in `spec.containers[0].image`. The whole is the empty field."""

    def origin(self, field: str = "") -> Origin:
        if "spec" not in self.lines:  # A task's `pod` may leave that level out.
            field = field.removeprefix("spec.")
        known = field
        while known and known not in self.lines:
            known = re.sub(r"[.\[]?[^.\[]*$", "", known)
        return Origin(path=f"{self.path}.{field}".rstrip("."), line=self.lines.get(known))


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
    optional: bool = False
    verbatim: bool = False
    """Keep the final newline of a `str`."""
    value_at: Address | None = None
    metadata_at: Address | None = None
    location_at: list[Address] = Field(default_factory=list)
    """Where the report may say that a `path` was written somewhere else. The first one wins."""


class Setup(Model):
    """A step that installs Python packages before the command."""

    wrapper: list[str]
    """What a container runs, with the task's command as its arguments."""
    script: str
    """The same installs alone, for a back end that keeps the environment between attempts."""


class Task(Model):
    """A container. Its terms read `inputs`, `outputs` (their paths), `attempt` and `env`."""

    kind: Literal["task"] = "task"
    image: Term | None = None
    command: list[Term] = Field(default_factory=list)
    args: list[Term] = Field(default_factory=list)
    """In both, a term that gives a list stands for that many arguments."""
    script: str | None = None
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


class Resource(Model):
    """Any Kubernetes object. Its conditions and outputs are CEL over the object itself."""

    kind: Literal["resource"] = "resource"
    manifest: Manifest
    artifacts: list[str] = Field(default_factory=list)
    success: str | None = None
    failure: str | None = None
    outputs: dict[str, str] = Field(default_factory=dict)


Runnable: TypeAlias = Annotated[Task | Resource, Field(discriminator="kind")]
"""A body that an executor runs."""


class Node(Model):
    """A step of a graph. Its inputs read `params`, `tasks.<sibling>` and `run`."""

    after: list[str] = Field(default_factory=list)
    """Every sibling that must end first, including those that the inputs read."""
    inputs: dict[str, Term] = Field(default_factory=dict)
    retry: RetryPolicy = Field(default_factory=RetryPolicy)
    timeout: float | None = None
    interruptible: bool = False
    body: Runnable


class Graph(Model):
    nodes: dict[str, Node]
    outputs: dict[str, Term] = Field(default_factory=dict)


class Plan(Model):
    name: str
    graphs: dict[str, Graph]
    entry: str = "main"

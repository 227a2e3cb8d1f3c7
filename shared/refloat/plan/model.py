"""The plan: the one description of a pipeline that every source format compiles to.

The compiler turns native, KFP, Argo, Katib and Flyte sources into a `Plan`. The scheduler and the
executors read only the plan, so nothing after the compiler knows the format.

A `Plan` is a set of named `Graph`s, and a graph is a set of named `NodeSpec`s. A node has two
halves. Its own fields connect it to its graph: which nodes it waits for, whether it runs, and where
its `inputs` come from. Its `body` says what to do with those inputs:

    Task       run a command, a script or a Python step, as a process or in a pod
    Resource   create or delete a Kubernetes object
    Call       run another graph of the plan, or one that is compiled from an input
    Loop       run one node for each item of a list
    Search     run one node for each trial that the tuner proposes
    Gate       wait for an approval or for a time (see `gates.py`)

Wherever a value is not known until run time, the plan holds a term (see `terms.py`). For example,
this native task:

    report:
      command: [echo, "loss: ${{ tasks.train.outputs.loss }}"]

compiles to this node, apart from the input's name and some bookkeeping:

    NodeSpec(
        after=["train"],
        inputs={"loss": Read(address=("tasks", "train", "outputs", "loss"))},
        body=Task(command=["echo", Join(parts=["loss: ", Read(address=("inputs", "loss"))])]),
    )

When `train` has succeeded, the scheduler evaluates `inputs` to, say, `{"loss": 0.25}`, and writes
that to the journal. An executor gets the body with those inputs, and runs `echo "loss: 0.25"`.

A task or a resource never refers to another node, only to its own inputs. So an executor needs no
view of the run, and the same body with the same inputs computes the same thing wherever it stands
in a graph. That is what lets a resume or the cache reuse a result (see `identity.py`).

Plans are stored in journals, so the names and the defaults of these fields are part of the stored
format. All durations are in seconds.
"""

import math
import re
from typing import Annotated, Final, Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.common.values import ValueType
from refloat.plan.codebase import CodebaseFile
from refloat.plan.gates import Gate
from refloat.plan.previous import Previous
from refloat.plan.search import Study
from refloat.plan.terms import Address, Term
from refloat.plan.triggers import NotifyRule, Trigger

BackendName: TypeAlias = Literal["process", "kubernetes"]
OutputType: TypeAlias = ValueType | Literal["path"]
UNNAMED: Final = "pipeline"
"""The name of every pipeline that has none of its own."""
ARGUMENT: Final = "with."
"""An input whose name starts like this is an argument of a Python step."""


class Origin(Model):
    """Where a field was written in the source, so that a problem at run time can still name it."""

    path: str
    line: int | None = None
    file: str | None = None


class Manifest(Model):
    """A Kubernetes manifest or a patch on one, and where each of its fields was written."""

    term: Term
    """Evaluates to the manifest, given the body's inputs."""
    path: str
    """The manifest's own place in the source, such as `tasks.fit.resource`."""
    file: str | None = None
    lines: dict[str, int] = Field(default_factory=dict)
    """The line of each field, by a name such as `spec.containers[0].image`. The key "" is the
    manifest itself.
    """

    def origin(self, field: str = "") -> Origin:
        """Return where `field` was written, with the line of its nearest parent if it has none."""
        if "spec" not in self.lines:  # A task's `pod` may have the fields of `spec` at its top.
            field = field.removeprefix("spec.")
        known = field
        while known and known not in self.lines:
            known = re.sub(r"[.\[]?[^.\[]*$", "", known)  # Drop the last key or index.
        return Origin(
            path=f"{self.path}.{field}".rstrip("."), line=self.lines.get(known), file=self.file
        )


class CustomRule(Model):
    """A rule that gives a failure its verdict, written in a task or in the operator's file.

    Its conditions are `exit_codes`, `reasons`, and the regular expressions `message` and `log`. It
    matches when every condition that it sets holds.
    """

    name: str
    verdict: Literal["fatal", "system", "user"]
    exit_codes: list[int] = Field(default_factory=list)
    reasons: list[str] = Field(default_factory=list)
    message: str = ""
    log: str = ""
    grace: float | None = None
    """How long a stuck attempt may wait before the verdict applies."""
    advice: str = ""


class Growth(Model):
    """How a resource grows after an attempt ran out of it: times `factor`, up to `max`."""

    factor: float
    max: str


class RetryPolicy(Model):
    """How often a node gets another attempt, and how long it waits before each."""

    limit: int = 0
    """The budget of retries after `user` verdicts."""
    system_limit: int = 5
    """The budget of retries after `system` verdicts, such as for an eviction."""
    backoff: float = 1
    """The wait before the first retry. It grows by `factor` each time, up to `max_backoff`."""
    factor: float = 2
    max_backoff: float = 3600
    jitter: float = 0
    """The fraction by which a wait is made longer or shorter at random."""
    within: float | None = None
    """No retry is made that would be due more than this long after the first attempt."""
    stops_at_within: bool = False
    """Whether a retry that is still running when `within` has passed is stopped."""
    condition: Term | None = None
    """If this is false after a `user` verdict, no retry is made. It reads `failure`, which has the
    attempt's facts and its `rule`, its `seconds`, and the number of `retries` so far.
    """
    rules: list[CustomRule] = Field(default_factory=list)
    growth: dict[str, Growth] = Field(default_factory=dict)
    """By the name of a resource, such as `memory`, how to raise it when it ran out."""


class Secret(Model):
    """One key of a named secret, which a task gets as an environment variable."""

    name: Term
    key: str
    optional: bool = False


class Output(Model):
    """One output of a task. The task writes it as a file of that name in its outputs folder.

    A task that has a `report` may describe the output there instead. The fields whose names end in
    `_at` are addresses in that report.
    """

    type: OutputType
    many: bool = False
    """Whether the output is a folder whose entries become a list, with one artifact for each."""
    optional: bool = False
    verbatim: bool = False
    """Whether a `str` keeps its final newline, which is otherwise removed."""
    value_at: Address | None = None
    metadata_at: Address | None = None
    location_at: list[Address] = Field(default_factory=list)
    """Where the report may say that a `path` was written somewhere else. The first address that has
    a value is used.
    """


class Sdk(Model):
    """A package that `script` installs separately, unless `version` or a later one is installed."""

    name: str
    version: str
    script: str


class Setup(Model):
    """How to install Python packages before a task's command runs."""

    wrapper: list[str]
    """The command that a container runs, with the task's own command as its arguments."""
    script: str
    """The same installs without the command, for a back end that reuses the environment."""
    sdk: Sdk | None = None


class Step(Model):
    """A Python function that a task calls in place of a command."""

    call: str
    """The function, as `module:name`."""
    code: str
    """A digest of the code and the files that it can reach. `Plan.bundles` has their names."""
    codebase: str
    """The digest of the blob that holds the `Codebase`. It is no part of the identity."""
    plans: bool = False
    """Whether the function is a dynamic pipeline, whose result is the source of its graph."""
    packages: list[str] = Field(default_factory=list)
    without: list[str] = Field(default_factory=list)
    """The patterns under `files` that exclude. The step does without those files."""
    strings: list[str] = Field(default_factory=list)
    outside: list[str] = Field(default_factory=list)
    has_all_files: bool = False
    """This and the two before it are those of its `Reach`."""
    flyte: Json = None
    """If the function is a flytekit task, how refloat/steps/flyte is to load it."""
    ignored: list[str] = Field(default_factory=list)
    """The arguments that, by the user's word, do not affect its result."""


class Task(Model):
    """A body that runs a command, a script or a Python step, as a process or in a pod.

    The executor evaluates its terms. They can read `inputs`, `artifacts` (the inputs' artifacts
    with their local paths), `outputs` (the paths to write to), `attempt` and `env`.
    """

    kind: Literal["task"] = "task"
    image: Term | None = None
    command: list[Term] = Field(default_factory=list)
    args: list[Term] = Field(default_factory=list)
    """In `command` and `args`, a term that evaluates to a list gives one argument for each item."""
    script: Term | None = None
    """Text that the executor writes to a file. The command reads its path as `attempt.script`."""
    step: Step | None = None
    setup: Setup | None = None
    env: dict[str, Term] = Field(default_factory=dict)
    secrets: dict[str, Secret] = Field(default_factory=dict)
    """By the name of the environment variable that gets the secret's value."""
    files: str | None = None
    """The digest of the bundle that is unpacked into the working folder."""
    artifacts: list[str] = Field(default_factory=list)
    """The inputs that hold artifacts. Any other input is a plain value, even if it has the shape of
    an artifact.
    """
    outputs: dict[str, Output] = Field(default_factory=dict)
    media: dict[str, str] = Field(default_factory=dict)
    """By the name of an output, the extension that says how to show it if its file has none."""
    report: str | None = None
    """The name of a JSON file among the outputs, in which the task may describe the others."""
    requests: dict[str, Term] = Field(default_factory=dict)
    limits: dict[str, Term] = Field(default_factory=dict)
    origins: dict[str, Origin] = Field(default_factory=dict)
    """Where the fields `image`, `requests.<resource>` and `limits.<resource>` were written. The key
    "" is the task itself.
    """
    pod: Manifest | None = None
    """A strategic merge patch on the task's pod."""
    pod_defaults: Json = None
    """The operator's defaults for the pod, as a pod with one container. All else wins over them."""
    workload: Manifest | None = None
    """A resource whose pods run the task together, in place of one pod.

    Each of its pod templates is a patch on the task's pod, and its first container is the task's.
    Only the pods of the first template give outputs and a checkpoint.
    """
    checkpoint_every: float | None = None
    """How often the checkpoint folder is saved. None means that the task has no checkpoint."""
    hands_on: bool = False
    """Whether its checkpoint starts as its parent trial's, and ends as an output."""
    checkpoint_path: str | None = None
    """An absolute path at which the task expects its checkpoint folder as well."""
    imports: list[str] = Field(default_factory=list)
    """The inputs whose artifacts must be fetched even from a bucket other than the store."""
    mounts: dict[str, str] = Field(default_factory=dict)
    """The inputs that the task must find at a fixed path: that path, by the input's name."""
    shared_folder: str | None = None
    """A folder that must exist for a process, and that the run's other processes share."""
    isolated: bool = False
    """Whether the task was written for a container, so that as a process it must not share the
    machine's folders.
    """
    own_paths: list[Term] = Field(default_factory=list)
    """Absolute paths that the task expects to have to itself, besides those of `mounts`."""
    outputs_after_failure: bool = False
    """Whether later nodes can read the outputs that the task wrote before it failed."""
    exports: dict[str, Term] = Field(default_factory=dict)
    """By the name of a `path` output, a remote artifact that gets a copy (see `remotes.py`)."""
    success: Term | None = None
    """A condition on `results`, the outputs' values. If it is false, the attempt has failed."""
    peers: list[str] = Field(default_factory=list)
    """Other containers of its pod that do the work, so that the failure of one ends the attempt."""
    entrypoints: list[str] = Field(default_factory=list)
    """The containers whose command is only a wrapper, to which the image's own must be added."""

    @property
    def has_files(self) -> bool:
        """Whether anything must be put in its working folder."""
        return bool(self.files or self.step)


class Resource(Model):
    """A body that creates or deletes a Kubernetes object of any kind.

    `success`, `failure` and `outputs` are CEL expressions that read the object as the cluster
    reports it. `success` replaces the condition of the object's kind, and `failure` adds to that of
    its kind.
    """

    kind: Literal["resource"] = "resource"
    action: Literal["create", "delete"] = "create"
    manifest: Manifest
    pod_defaults: Json = None
    """The operator's defaults for each of the manifest's pod templates, as in `Task`."""
    artifacts: list[str] = Field(default_factory=list)
    """The inputs that hold artifacts. The manifest gets their URIs."""
    container: str | None = None
    """The container that does the work in the object's pods. The others are sidecars."""
    stays: bool = False
    """Whether the object is left on the cluster for good once it has succeeded."""
    success: str | None = None
    failure: str | None = None
    outputs: dict[str, str] = Field(default_factory=dict)


Runnable: TypeAlias = Annotated[Task | Resource, Field(discriminator="kind")]
"""A body that an executor runs. The scheduler handles the other bodies itself."""


class Generated(Model):
    """What a graph that is compiled at run time inherits from the node that calls it."""

    settings: dict[str, Json] = Field(default_factory=dict)
    files: list[str] = Field(default_factory=list)


class Call(Model):
    """A body that runs another graph of the plan, which users see as a group.

    The node's inputs become the graph's `params`, and the graph's outputs become the node's.
    """

    kind: Literal["call"] = "call"
    graph: str
    generated: Generated | None = None
    """If this is set, the graph is compiled from the input `source`, with the input `params`."""
    inline: bool = False
    """Whether the graph's terms can also read all that the calling node's terms can."""
    repeats: bool = False
    """Whether the node's `retry` runs the whole graph again. Otherwise that policy is the default
    for each node in the graph.
    """


class Loop(Model):
    """A body that runs the node `each` once for every item of the input `items`.

    The terms of `each` can read `item` and `index`, besides all that the loop's own node can.
    """

    kind: Literal["loop"] = "loop"
    each: "NodeSpec"
    parallelism: int | None = None
    """How many items may be under way at once."""
    outputs: list[str] = Field(default_factory=list)
    """The outputs of `each` to collect. Each becomes a list of the items' values, in item order."""
    flatten: list[str] = Field(default_factory=list)
    """Those `outputs` for which the items' lists are joined into one flat list."""
    keeps_places: bool = False
    """Whether a failed item leaves null in the collected lists, so that the later values keep their
    positions. An item that its condition skipped leaves nothing.
    """
    skips_null: bool = False
    """Whether a null item is skipped. This is set when the items are another loop's outputs, in
    which null marks an item that gave no value.
    """
    min_successes: int | float = 1.0
    """How many items must not fail for the loop to succeed. A float is a fraction of them all."""
    after_failure: Literal["go_on", "cancel"] = "go_on"
    """What becomes of the other items once too many have failed."""

    def failures_allowed(self, items: int) -> int:
        """It is negative if the loop has too few items to succeed."""
        least = self.min_successes
        return items - (least if isinstance(least, int) else math.ceil(round(least * items, 9)))


class Search(Model):
    """A body like a loop, whose items are the trials that the tuner proposes.

    Its outputs are `best` and `trials`, and with several objectives `pareto`.
    """

    kind: Literal["search"] = "search"
    each: "NodeSpec"
    parallelism: int = 1
    study: Study


class Memo(Model):
    """Lets the user's own key decide alone whether a result serves, whatever has changed."""

    key_input: str
    """The node's input that holds the key."""
    max_age: float | None = None


class Cache(Model):
    """Allows a node's result to be taken from another run."""

    scope: str = ""
    """Only nodes with the same scope share results."""
    by_identity: bool = True
    """Whether the node's identity is part of the cache key. KFP's custom cache keys turn this off,
    and the scope then stands in for the identity.
    """
    memo: Memo | None = None


class Reuse(Model):
    """Lets a task's attempts run in workers that stay. It is no part of the task's identity."""

    idle: float = 30
    workers: int = 8


class PoolUse(Model):
    """A part of a pool that a node must hold while it runs. Pools are shared by all runs."""

    name: Term
    units: int = 1
    size: int | None = None
    """The size of a pool that the pipeline itself defines, such as a mutex. With None, the
    operator's file gives it.
    """
    across_retries: bool = False
    """Whether the node keeps its pools while it waits for another attempt."""


class NodeSpec(Model):
    """One node of a graph: when it runs, which inputs it takes, and the body that it runs.

    The scheduler evaluates its terms. They can read `params`, `tasks.<sibling>`, `previous`, `run`
    and `node`. A sibling is another node of the same graph.

    When the siblings in `after` have ended, the scheduler checks `trigger`, `requires` and `when`,
    in that order. If all allow the node to run, it evaluates `inputs` and starts the body.
    """

    after: list[str] = Field(default_factory=list)
    """Every sibling that must end first, including those that the terms read."""
    follows: list[str] = Field(default_factory=list)
    """Those siblings in `after` that the user named explicitly. The node may depend on their side
    effects, so its result is not reused once one of them has run again.
    """
    trigger: Literal["succeeded", "ended", "always"] = "succeeded"
    """Whether the siblings in `after` must have `succeeded`, or only have `ended`. With `always`,
    the node runs even if the run is cancelled.
    """
    requires: Term | None = None
    """A condition on how those siblings ended. If it is false, the node is skipped as `omitted`."""
    when: Term | None = None
    """The user's condition. If it is false or absent, the node is skipped."""
    inputs: dict[str, Term] = Field(default_factory=dict)
    strict: bool = False
    """Whether the node is skipped if an input is absent. Otherwise that input is left out."""
    allow_failure: bool = False
    """Whether the nodes after this one still run if it fails."""
    allowed_verdicts: list[str] = Field(default_factory=list)
    """If this is not empty, `allow_failure` covers only failures with one of these verdicts."""
    retry: RetryPolicy | None = None
    """None inherits the policy of the enclosing group, loop or search."""
    timeout: float | None = None
    """How long each attempt may run. None inherits the timeout in the same way."""
    interruptible: bool = False
    """Whether the node may run on spot hosts."""
    reuse: Reuse | Literal[False] | None = None
    """None leaves it to the operator's defaults, and to the run's submission."""
    cache: Cache | None = None
    pools: list[PoolUse] = Field(default_factory=list)
    """It gets all of these at once. A group holds them until the nodes inside it have ended."""
    challenges: bool = False
    """Whether it decides if the run replaces a champion, which `Plan.previous` has found."""
    follows_challenge: bool = False
    """Whether it comes after such a node, and so may be a part of replacing the champion."""
    lasting_outputs: list[str] = Field(default_factory=list)
    """The outputs that a group or a loop gives even if it fails or is stopped."""
    body: Annotated[Task | Resource | Call | Loop | Search | Gate, Field(discriminator="kind")]

    @property
    def terms(self) -> list[Term]:
        """Every term that is evaluated in the graph's scope, including those of a loop's `each`."""
        own = [*self.inputs.values(), *(t for t in (self.requires, self.when) if t is not None)]
        own += (each.name for each in self.pools)
        return own + (self.body.each.terms if isinstance(self.body, Loop | Search) else [])


class Graph(Model):
    """A set of nodes. The order in which they run follows from each node's `after`."""

    nodes: dict[str, NodeSpec]
    outputs: dict[str, Term] = Field(default_factory=dict)
    """Terms that are evaluated in the graph's scope when the nodes have ended."""
    spreads: bool = False
    """Whether the run's outputs are the entries of the output `result`, if that is a map."""
    parallelism: int | None = None
    """How many of its nodes may be under way at once."""
    deciding: list[str] | None = None
    """If this is given, only these nodes can fail the graph, as with the targets of an Argo DAG. A
    skipped node then carries the failure of the nodes before it.
    """
    after_failure: Literal["go_on", "start_nothing", "cancel"] = "go_on"
    """What becomes of the other nodes once one has failed and was not allowed to.

    With `start_nothing`, what is under way goes on, and a failed item of a loop counts at once.
    `always` nodes run in any case.
    """

    @property
    def terms(self) -> list[Term]:
        return [*self.outputs.values(), *(t for node in self.nodes.values() for t in node.terms)]


class Plan(Model):
    """A compiled pipeline. A run starts with the graph `entry`, and calls reach the others."""

    name: str
    graphs: dict[str, Graph]
    entry: str = "main"
    deadline: float | None = None
    """How long the run may take. A resume gets the whole time again."""
    parallelism: int | None = None
    """How many attempts may be under way at once, in the whole run."""
    path_params: list[str] = Field(default_factory=list)
    """The parameters that hold artifacts. Any other parameter is a plain value, even if it has the
    shape of an artifact.
    """
    bundles: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By the digest of a bundle, the digest of each file in it. A forecast compares these to name
    the files that have changed. A Python step's code has such a listing too.
    """
    codebase: dict[str, CodebaseFile] = Field(default_factory=dict)
    """The files that the arguments of Python steps may name."""
    labels: dict[str, Term] = Field(default_factory=dict)
    """Terms that are evaluated in the top graph's scope when the run ends."""
    previous: dict[str, Previous] = Field(default_factory=dict)
    triggers: list[Trigger] = Field(default_factory=list)
    notify: list[NotifyRule] = Field(default_factory=list)
    paused: bool | None = None
    """Whether its triggers are paused when it is deployed. None leaves them as they are."""
    priority: int = 0
    """That of a run whose submission gives none."""
    notes: list[Problem] = Field(default_factory=list)
    """Notes for the user on what the source asks for and Refloat provides in another way."""

"""What a front end is given besides its documents, and where it puts its results.

A front end gets a `Source` for its file and returns an `Interface`. It adds its graphs, bundles and
notes to the `CompileContext`, which all the files of one run share.
"""

import base64
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Problem
from refloat.config.operator_file import OperatorConfig
from refloat.documents.fields import Place
from refloat.plan.codebase import Codebase, CodebaseFile
from refloat.plan.model import Graph
from refloat.plan.previous import Previous
from refloat.plan.terms import Term
from refloat.plan.triggers import NotifyRule, Trigger
from refloat.protocol.bundles import Files
from refloat.reach.walk import Code
from refloat_compiler.capabilities import Capabilities
from refloat_compiler.frontends.common.params import Param

CATALOG: Final = "catalog"
"""The first word of a question that is for the catalog, and not for the cluster."""


@dataclass
class CompileEnvironment:
    """The inputs of a compilation that come from the installation and the run, not the source."""

    config: OperatorConfig = field(default_factory=OperatorConfig)
    shared_folder: str = "/refloat/shared"
    """The folder in which the run's processes can share files."""
    store_url: str = ""
    """The run's folder in the store, which is a KFP pipeline's root unless it names its own."""
    argo: str = "auto"
    """The REFLOAT_ARGO setting: whether a Workflow is compiled, or applied for Argo to run."""
    trials: int | None = None
    """A number of trials that overrides the one in each search."""
    deploying: bool = False
    """Whether the pipeline is to be stored. Its runs can then give the parameters that it lacks,
    and a file of templates need have nothing to run."""
    accepts_libraries: bool = False
    """Whether such a file is valid without being deployed, as it is in a check."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The run's labels."""
    is_stored: bool = False
    """Whether the pipeline is stored, or is to be, so that its triggers take effect."""
    knows_pools: bool = True
    """False if `config` may not be the installation's, as in a check on the user's machine."""
    has_catalog: bool = False
    """Whether the caller can look up stored pipelines."""
    answers: dict[tuple[str, ...], Json] = field(default_factory=dict)
    """The answers of the cluster and of the catalog, by question."""

    @property
    def pool_sizes(self) -> dict[str, int] | None:
        return self.config.pools if self.knows_pools else None


@dataclass
class CompileContext:
    """The state of one compilation, which the main source and the files that it names share."""

    files: Files
    capabilities: Capabilities
    environment: CompileEnvironment
    codebase: Codebase | None = None
    is_generated: bool = False
    """Whether the source was made by a task of a run."""
    pipelines: Mapping[str, str] = field(default_factory=dict)
    """The other files that were sent, by path."""
    graphs: dict[str, Graph] = field(default_factory=dict)
    bundles: dict[str, bytes] = field(default_factory=dict)
    """The packed `files` of the tasks, by digest."""
    bundle_listings: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each bundle, a short digest of each file, so that a forecast can name those that
    changed."""
    listed_files: set[str] = field(default_factory=set)
    """The files that some `files` list matches. Any other that was sent is a problem."""
    notes: list[Problem] = field(default_factory=list)
    questions: list[tuple[str, ...]] = field(default_factory=list)
    searches: int = 0
    """How many searches have been read."""
    _node_count: int = 0

    @property
    def needs_image(self) -> bool:
        """Whether a task must name its image, because it needs one and the operator gives none."""
        return self.capabilities.requires_image and not self.environment.config.defaults.image

    @cached_property
    def code(self) -> Code:
        """A submission that has no codebase may have its modules in `files`."""
        if self.codebase is None:
            self.codebase = Codebase()
            for name, file in self.files.items():
                if name.endswith((".py", ".txt")):
                    data = file.encode() if isinstance(file, str) else file.base64
                    self.codebase.sources[name] = base64.b64encode(data).decode()
                    self.codebase.files[name] = CodebaseFile(
                        digest=hashlib.sha256(data).hexdigest()
                    )
                    self.listed_files.add(name)
        return Code(self.codebase, self.codebase_source)

    @cached_property
    def codebase_bundle(self) -> str:
        """The digest of the blob from which executors read the codebase."""
        data = self.code.codebase.model_dump_json().encode()
        self.bundles[digest := hashlib.sha256(data).hexdigest()] = data
        return digest

    def codebase_source(self, name: str) -> bytes | None:
        text = self.code.codebase.sources.get(name)
        return None if text is None else base64.b64decode(text)

    def ask_cluster(self, *question: str) -> Json:
        """The cluster's answer, or None if it is not known.

        On a back end with a cluster, an unanswered question is recorded, so that the caller of
        `compile_source` can find the answer and compile again.
        """
        if self.capabilities.has_cluster and question not in self.environment.answers:
            self.questions.append(question)
        return self.environment.answers.get(question)

    def stored_source(self, name: str) -> str | None:
        """The text of a stored pipeline's latest version, or None if none is known by that name.

        The question is recorded as `ask_cluster` does it.
        """
        question = (CATALOG, name)
        if self.environment.has_catalog and question not in self.environment.answers:
            self.questions.append(question)
        return self.environment.answers.get(question)

    def note(self, place: Place, message: str) -> None:
        """Tell the user, once, that something is done differently from what the source says."""
        if all(note.message != message for note in self.notes):
            self.notes.append(Problem(**place.origin.model_dump(), message=message))

    def reserve_nodes(self, place: Place, nodes: int) -> bool:
        """Count `nodes` towards the plan's limit. Reports a problem and returns False beyond it."""
        self._node_count += nodes
        if self._node_count > limits.NODES:
            place.problem(f"a pipeline may have {limits.NODES:,} tasks", "Use a loop, or split it.")
        return self._node_count <= limits.NODES


@dataclass
class Interface:
    """A pipeline as its caller sees it: its parameters, its outputs and its graph."""

    name: str
    graph: str
    params: Mapping[str, Param]
    outputs: list[str]
    deadline: float | None = None
    parallelism: int | None = None
    inherits: bool = False
    """Whether its tasks take the caller's settings and files. Only the native format's do."""
    labels: dict[str, Term] = field(default_factory=dict)
    previous: dict[str, Previous] = field(default_factory=dict)
    triggers: list[Trigger] = field(default_factory=list)
    notify: list[NotifyRule] = field(default_factory=list)
    paused: bool | None = None
    priority: int = 0
    """These six go into the `Plan`, if this is the main pipeline."""


@dataclass
class Inherited:
    """The settings and files that a pipeline's tasks take from the pipeline that calls it.

    A task's own settings take precedence.
    """

    settings: dict[str, Place] = field(default_factory=dict)
    files: Files = field(default_factory=dict)


@dataclass
class Source:
    """One file to compile: the main one, or one that a task names."""

    context: CompileContext
    graph: str
    """The name for the file's top graph, and the prefix for the names of its other graphs."""
    path: str | None
    """None for the main file."""
    is_json: bool
    declare: Callable[[Interface], dict[str, Json]]
    """The front end calls this as soon as it knows the interface, and gets the values of those
    parameters that are static."""
    include: Callable[[Place, str, Mapping[str, Json], Inherited], Interface | None]
    """Compiles another file, given the place that names it, its path, its arguments and what it
    inherits. An argument that is not static is ABSENT. Returns None after reporting a problem."""
    inherited: Inherited

    @property
    def is_called(self) -> bool:
        """Whether a task calls this pipeline, which is then not the whole run."""
        return self.path is not None or self.context.is_generated

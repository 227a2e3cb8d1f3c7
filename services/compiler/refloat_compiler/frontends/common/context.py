"""What a front end is given besides its documents, and what it leaves behind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Problem
from refloat.config.operator_file import Config
from refloat.documents.fields import Place
from refloat.plan.model import Graph
from refloat.protocol.bundles import Files
from refloat_compiler.capabilities import Capabilities
from refloat_compiler.frontends.common.params import Param


@dataclass
class CompileEnvironment:
    """What the installation, and not the submitter, says about a run."""

    config: Config = field(default_factory=Config)
    shared_folder: str = "/refloat/shared"
    """Where the run's processes can share files."""
    store_url: str = ""
    argo: str = "auto"
    trials: int | None = None
    """In place of each search's own number."""
    answers: dict[tuple[str, ...], Json] = field(default_factory=dict)
    """What an executor has said of its cluster."""


@dataclass
class CompileContext:
    """What the sources of one run have in common."""

    files: Files
    capabilities: Capabilities
    environment: CompileEnvironment
    graphs: dict[str, Graph] = field(default_factory=dict)
    bundles: dict[str, bytes] = field(default_factory=dict)
    """By digest."""
    bundle_listings: dict[str, dict[str, str]] = field(default_factory=dict)
    listed_files: set[str] = field(default_factory=set)
    notes: list[Problem] = field(default_factory=list)
    questions: list[tuple[str, ...]] = field(default_factory=list)
    searches: int = 0
    _node_count: int = 0

    def ask_cluster(self, *question: str) -> Json:
        """What the cluster says, or None. Whoever can find out then compiles again."""
        if self.capabilities.has_cluster and question not in self.environment.answers:
            self.questions.append(question)
        return self.environment.answers.get(question)

    def note(self, place: Place, message: str) -> None:
        """Tell of something that is met in another way than the source says."""
        if all(note.message != message for note in self.notes):
            self.notes.append(Problem(**place.origin.model_dump(), message=message))

    def reserve_nodes(self, place: Place, nodes: int) -> bool:
        self._node_count += nodes
        if self._node_count > limits.NODES:
            place.problem(f"a pipeline may have {limits.NODES:,} tasks", "Use a loop, or split it.")
        return self._node_count <= limits.NODES


@dataclass
class Interface:
    """A pipeline as its caller sees it."""

    name: str
    graph: str
    params: Mapping[str, Param]
    outputs: list[str]
    deadline: float | None = None
    parallelism: int | None = None
    inherits: bool = False
    """Whether its format has a place for its caller's settings and files."""


@dataclass
class Inherited:
    """What a pipeline's tasks get from the pipeline that names it, unless they have their own."""

    settings: dict[str, Place] = field(default_factory=dict)
    files: Files = field(default_factory=dict)


@dataclass
class Source:
    """One file: the main one, or one that a task names."""

    context: CompileContext
    graph: str
    """The name for its graph. Those of the graphs in it begin with it."""
    path: str | None
    is_json: bool
    declare: Callable[[Interface], dict[str, Json]]
    """Called as soon as the interface is known. Gives the parameters' values, where known."""
    include: Callable[[Place, str, Mapping[str, Json], Inherited], Interface | None]
    """Compiles another file, with the values of its parameters. Those not known are ABSENT."""
    inherited: Inherited

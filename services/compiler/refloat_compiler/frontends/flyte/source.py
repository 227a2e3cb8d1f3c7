"""The shape of a Flyte source. Stored pipelines hold such sources, so a field keeps its meaning."""

from typing import Literal, TypeAlias

from pydantic import ConfigDict, Field

from refloat.common.model import Json, Model

Line: TypeAlias = tuple[str, int]
"""A file of the user's and a line in it."""


class Strict(Model):
    model_config = ConfigDict(extra="forbid")


class Type(Strict):
    kind: Literal[
        "none", "int", "float", "str", "bool", "datetime", "duration", "binary", "error", "struct",
        "enum", "list", "map", "union", "file", "folder", "pickle", "dataset",
    ]  # fmt: skip
    of: "Type | None" = None
    variants: list["Type"] = Field(default_factory=list)
    values: list[str] = Field(default_factory=list)
    name: str = ""
    fields: list[str] | None = None
    required: list[str] = Field(default_factory=list)
    members: dict[str, "Type"] = Field(default_factory=dict)
    """For a parameter, the types of those of a dataclass's fields that hold files."""

    @property
    def options(self) -> list["Type"]:
        """What a value of this type may be, apart from None."""
        return [each for each in self.variants or [self] if each.kind != "none"]


class Binding(Strict):
    """Where a value comes from: a parameter, a node, its `items` or `entries`, or else `value`."""

    value: Json = None
    param: str | None = None
    node: str | None = None
    output: str = ""
    path: list[str | int] = Field(default_factory=list)
    items: list["Binding"] | None = None
    entries: dict[str, "Binding"] | None = None


class Condition(Strict):
    operator: Literal["==", "!=", "<", "<=", ">", ">=", "and", "or"]
    values: tuple[Binding, Binding] | None = None
    parts: "tuple[Condition, Condition] | None" = None


class Case(Strict):
    condition: Condition | None = None
    error: str | None = None
    nodes: list["Node"] = Field(default_factory=list)
    outputs: dict[str, Binding] = Field(default_factory=dict)


class Wait(Strict):
    sleep: float | None = None
    message: str = ""
    asks: Type | None = None
    timeout: float | None = None


class Map(Strict):
    over: list[str]
    """The inputs that are lists of the items' values. Each item gets the others whole."""
    parallelism: int | None = Field(default=None, gt=0)
    min_successes: int | float = Field(ge=0)
    runs_all: bool = False


class Node(Strict):
    """It has one of `task`, `graph`, `gate`, `cases` and `echoes`."""

    name: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,62}$")
    place: Line
    after: list[str] = Field(default_factory=list)
    inputs: dict[str, Binding] = Field(default_factory=dict)
    map: Map | None = None
    task: str | None = None
    graph: str | None = None
    gate: Wait | None = None
    cases: list[Case] | None = None
    echoes: dict[str, str] = Field(default_factory=dict)
    """The input that each output repeats."""


class Workflow(Strict):
    nodes: list[Node]
    outputs: dict[str, Binding]
    fails_at_once: bool = True
    on_failure: Node | None = None
    takes_error: bool = False


class SecretKey(Strict):
    group: str
    key: str
    env_var: str = ""
    """Another variable, which has the value or else the path of the file."""
    is_file: bool = True


class Caching(Strict):
    version: str
    ignored: list[str]


class RawContainer(Strict):
    command: list[str]
    inputs: dict[str, Type]
    input_folder: str
    output_folder: str


class FlyteTask(Strict):
    """A task, with the overrides of the nodes that use this entry."""

    name: str
    place: Line
    outputs: dict[str, Type]
    call: str = ""
    """What holds its code, as `module:name`."""
    resolver: list[str] = Field(default_factory=list)
    """The flytekit object that finds it, and that one's arguments."""
    dynamic: bool = False
    container: RawContainer | None = None
    plugin: str = ""
    """Its type, such as `ray`, if on a cluster it is more than one container."""
    plugin_config: dict[str, Json] = Field(default_factory=dict)
    has_deck: bool = False
    image: str | None = None
    image_id: str = ""
    packages: list[str] = Field(default_factory=list)
    is_built: bool = False
    """Whether `image` has the packages already."""
    lacks_flytekit: bool = False
    env: dict[str, str] = Field(default_factory=dict)
    secrets: list[SecretKey] = Field(default_factory=list)
    requests: dict[str, str] = Field(default_factory=dict)
    limits: dict[str, str] = Field(default_factory=dict)
    pod: dict[str, Json] = Field(default_factory=dict)
    placement: dict[str, Json] = Field(default_factory=dict)
    """More for the pod, which a process can do without."""
    pod_template_name: str = ""
    retries: int = Field(default=0, ge=0)
    timeout: float | None = Field(default=None, gt=0)
    interruptible: bool | None = None
    cache: Caching | None = None


class Parameter(Strict):
    type: Type
    default: Binding | None = None


class Schedule(Strict):
    cron: str | None = None
    every: float | None = Field(default=None, ge=1)
    time_param: str | None = None
    at_once: int | None = Field(default=None, gt=0)


class Quantity(Strict):
    path: str
    resource: str
    amount: str
    place: Line


class Note(Strict):
    message: str
    place: Line


class FlyteSource(Strict):
    flytekit: str
    """Its version."""
    name: str
    place: Line
    default_image: str
    main: str
    params: dict[str, Parameter]
    fixed: dict[str, Binding] = Field(default_factory=dict)
    constants: list[str] = Field(default_factory=list)
    """The parameters that stand for files among its constants."""
    schedule: Schedule | None = None
    parallelism: int | None = Field(default=None, gt=0)
    graphs: dict[str, Workflow]
    tasks: dict[str, FlyteTask]
    quantities: list[Quantity] = Field(default_factory=list)
    notes: list[Note] = Field(default_factory=list)

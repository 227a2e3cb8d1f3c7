"""A whole pipeline of the native format."""

from typing import Final, cast, get_args

from refloat import bundles, limits
from refloat.document import Scalar
from refloat.plan import Graph, Output, Plan, Task
from refloat.problems import quote
from refloat.reader import Place
from refloat.terms import ABSENT, Constant, Term
from refloat.values import ValueType, check_json, conform, from_text, type_of
from refloat_compiler.graphs import check_cycles, check_size
from refloat_compiler.native import task as tasks
from refloat_compiler.native.names import named_entries
from refloat_compiler.native.references import Names
from refloat_compiler.native.templates import Scope
from refloat_compiler.params import Param, bind
from refloat_compiler.submission import Submission

FIELDS: Final = (
    "version",
    "name",
    "description",
    "params",
    "files",
    "defaults",
    "tasks",
    "outputs",
)
_REFUSED: Final = {
    **dict.fromkeys(("steps", "jobs"), "Did you mean 'tasks'?"),
    **dict.fromkeys(tasks.SETTINGS, "Put it under `defaults`, or in a task."),
    **dict.fromkeys(("finally", "deadline", "parallelism"), tasks.NOT_YET),
}


def compile_native(top: Place, submission: Submission) -> Plan:
    # An `x-` field is a place to define anchors, as in Compose files.
    top_fields = top.fields([*FIELDS, *(k for k in top.entries() if k.startswith("x-"))], _REFUSED)
    if "version" in top_fields:
        top_fields["version"].choice(["1"], "versions")
    name = top_fields["name"].text() if "name" in top_fields else None
    declared = {n: _read_param(p) for n, p in named_entries(top_fields.get("params")).items()}
    submission.params = bind(declared, submission.given, top.problems)
    bundle = _read_files(top, top_fields.get("files"), submission)

    places = named_entries(top_fields.get("tasks"))
    if not places:
        top_fields.get("tasks", top).problem("the pipeline has no tasks", "Add one under `tasks`.")
    elif not check_size(top_fields["tasks"], len(places)):
        places = {}
    fields = {n: place.fields(tasks.FIELDS, tasks.REFUSED) for n, place in places.items()}
    outputs = {n: tasks.read_outputs(fields[n]) for n in places}
    scope = _scope(declared, outputs, submission)
    defaults = tasks.Settings()
    if "defaults" in top_fields:
        defaults = defaults.under(top_fields["defaults"].fields(tasks.SETTINGS))

    nodes = {}
    for task_name, place in places.items():
        task = Task(outputs=outputs[task_name], files=bundle)
        nodes[task_name] = tasks.read_task(place, fields[task_name], task, defaults, scope)
        if (
            "resource" not in fields[task_name]
            and task.image is None
            and submission.backend == "kubernetes"
        ):
            place.problem("a pod needs an image", "Set `image` here, or under `defaults`.")
    check_cycles(nodes, places)
    results = {
        n: _read_output(p, scope) for n, p in named_entries(top_fields.get("outputs")).items()
    }
    graph = Graph(nodes=nodes, outputs=results)
    return Plan(name=(name or "pipeline")[:200], graphs={"main": graph})


def _scope(
    params: dict[str, Param], outputs: dict[str, dict[str, Output]], submission: Submission
) -> Scope:
    names: Names = {
        "params": dict.fromkeys(params),
        "run": dict.fromkeys(("id", "name")),
        "tasks": {n: {"state": None, "outputs": dict.fromkeys(o)} for n, o in outputs.items()},
    }
    paths = {
        ("tasks", task, "outputs", name)[:length]
        for task, declared in outputs.items()
        for name, output in declared.items()
        if output.type == "path"
        for length in (2, 3, 4)
    }
    return Scope(names, submission.params, paths)


def _read_param(place: Place) -> Param:
    kind: ValueType | None = None
    default: Place | None = place
    if place.is_mapping and place.entries().keys() & {"type", "default"}:
        fields = place.fields(("type", "default", "description"))
        default = fields.get("default")
        if "type" in fields:
            kind = cast(ValueType, fields["type"].choice(get_args(ValueType), "types") or "json")
    if default is None or default.is_null:
        if kind is None:
            fix = "Give it a default, or write {type: str} to make it required."
            place.problem("the parameter has neither a default nor a type", fix)
        return Param(kind or "json", place.line, required=kind is not None)
    tree, kind = default.tree, kind or type_of(default.value())
    if isinstance(tree, Scalar) and kind != "json":
        value = default.attempt(lambda: from_text(tree.text, kind))
    else:
        value = default.attempt(lambda: conform(default.value(), kind))
    return Param(kind, place.line, ABSENT if value is None else value)


def _read_output(place: Place, scope: Scope) -> Term:
    if isinstance(place.tree, Scalar) and not isinstance(place.value(), str):
        return Constant(value=place.attempt(lambda: check_json(place.value())))
    return place.read(scope.term) or ""


def _read_files(top: Place, listed: Place | None, submission: Submission) -> str | None:
    """Bundle the submitted files, which must be the listed ones. Gives the bundle's digest."""
    unlisted = set(submission.files)
    for place in listed.one_or_more() if listed else []:
        if (text := place.text()) is None:
            continue
        path = bundles.inner_path(text)
        found = {name for name in submission.files if f"{name}/".startswith(f"{path}/")}
        unlisted -= found
        if path in (None, "."):
            fix = "Name a file or a folder inside the one that holds the pipeline."
            place.problem(f"{quote(text)} is not beside the pipeline", fix)
        elif not found:
            fix = "Its path is relative to the pipeline file. An event carries it in `files`."
            place.problem(f"there is no file {quote(text)}", fix)
    for name in sorted(submission.files):
        folders = (name[:index] for index, char in enumerate(name) if char == "/")
        if bundles.inner_path(name) != name or any(f in submission.files for f in folders):
            top.problem(f"a file cannot be named {quote(name)}", "Use a plain relative path.")
        elif name in unlisted:
            top.problem(f"the file {quote(name)} was sent but not listed", "Add it to `files`.")
    if len(submission.files) > limits.FILES_COUNT:
        top.problem(f"there are more than {limits.FILES_COUNT:,} files", "List only code.")
    if not submission.files:
        return None
    digest, data = bundles.pack(submission.files)
    submission.bundles[digest] = data
    return digest

"""Compiles a file in the native format: its parameters, its defaults and its top graph."""

from functools import partial
from typing import cast

from refloat.common.values import conform, from_text, type_of
from refloat.config.notify_rules import read_notify
from refloat.config.task_settings import SETTINGS, read_bool, read_timeout
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.plan.model import OutputType
from refloat.plan.terms import ABSENT
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.common.params import Param, convert
from refloat_compiler.frontends.native import labels, numbers
from refloat_compiler.frontends.native.container import TYPES
from refloat_compiler.frontends.native.failing import stop_at_failure
from refloat_compiler.frontends.native.fields import NOT_IN_PIPELINE, PIPELINE
from refloat_compiler.frontends.native.files import FileLists
from refloat_compiler.frontends.native.graph import GraphReader
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.parallelism import read_parallelism
from refloat_compiler.frontends.native.python_notes import read_notes
from refloat_compiler.frontends.native.references import Names
from refloat_compiler.frontends.native.scope import Scope
from refloat_compiler.frontends.native.settings import Settings
from refloat_compiler.frontends.native.triggers import read_triggers


def is_native(documents: list[Place]) -> bool:
    """True for any mapping but a Kubernetes object, so a misspelt `tasks` is reported as such."""
    return not documents[0].entries().keys() >= {"apiVersion", "kind"}


def compile_native(documents: list[Place], source: Source) -> Interface:
    top, *others = documents
    for extra in others:
        extra.problem("a second document begins here", "Keep one pipeline in a file.")
    # An `x-` field is a place to define anchors, as in Compose files.
    anchors = [key for key in top.entries() if key.startswith("x-")]
    notes = read_notes(top, source)
    known = [*PIPELINE, *anchors, *(["python"] if "python" in top.entries() else [])]
    fields = top.fields(known, NOT_IN_PIPELINE)
    if "version" in fields:
        fields["version"].choice(["1"], "versions")
    name = fields["name"].text() if "name" in fields else None
    params = {n: _read_param(place) for n, place in named_entries(fields.get("params")).items()}
    for param in params.values():
        param.takes_pickles = notes.is_traced
    for optional in params.keys() & notes.optional:
        params[optional].default, params[optional].required = None, False
    interface = Interface(
        name or "", source.graph, params, list(named_entries(fields.get("outputs"))), inherits=True
    )
    values = source.declare(interface)
    names: Names = {
        "params": dict.fromkeys(params),
        "run": dict.fromkeys(("id", "name")),
        "tasks": {},
    }
    paths = {("params", name) for name, param in params.items() if param.type == "path"}
    scope = Scope(
        names=names,
        params=values,
        paths=paths,
        unknown=params.keys() - values.keys() if source.path else set(),
        guarded=bool(source.path),
    ).with_spellings(numbers.parameter_values(fields.get("params"), params))
    if "deadline" in fields:
        interface.deadline = read_timeout(fields["deadline"], scope.read_static)
    interface.parallelism = read_parallelism(fields.get("parallelism"), scope)
    interface.triggers = read_triggers(fields.get("triggers"), params)
    interface.notify = read_notify(fields["notify"]) if "notify" in fields else []
    for key in sorted(fields.keys() & {"triggers", "notify"}):
        if source.is_called:
            source.context.note(fields[key], f"`{key}` has no effect in a pipeline that is called")
        elif not source.context.environment.is_stored:
            source.context.note(fields[key], f"`{key}` takes effect only through `refloat deploy`")
    defaults = Settings().merged_with(source.inherited.settings)
    defaults = defaults.merged_with({"files": fields["files"]} if "files" in fields else {})
    defaults = defaults.merged_with(
        fields["defaults"].fields(SETTINGS) if "defaults" in fields else {}
    )
    reader = GraphReader(source, FileLists(source), notes)
    for listed in defaults.files:
        reader.files.check(listed)
    scope = labels.with_previous(fields.get("previous"), scope)
    at_end = reader.read(source.graph, top, fields, scope, defaults).scope
    interface.labels = labels.read_labels(fields.get("labels"), at_end, source)
    interface.previous = labels.read_previous(fields.get("previous"), scope, source, interface)
    source.context.graphs[source.graph].spreads = notes.spreads
    if read_bool(fields.get("fail_fast"), scope.read_static):
        stop_at_failure(source.context.graphs[source.graph], source.context.graphs)
    return interface


def _read_param(place: Place) -> Param:
    """A parameter, written as its default alone, or as a mapping with `type` or `default`."""
    kind: OutputType | None = None
    default: Place | None = place
    description = ""
    if place.is_mapping and place.entries().keys() & {"type", "default"}:
        fields = place.fields(("type", "default", "description"))
        default = fields.get("default")
        description = (fields["description"].text() or "") if "description" in fields else ""
        if "type" in fields:
            kind = cast(OutputType, fields["type"].choice(TYPES, "types") or "json")
    if default is None or default.is_null:
        if kind is None:
            fix = "Give it a default, or write {type: str} to make it required."
            place.problem("the parameter has neither a default nor a type", fix)
        return Param(
            kind or "json", place.origin, required=kind is not None, description=description
        )
    tree = default.tree
    param = Param(kind or type_of(default.value()), place.origin, description=description)
    kind = param.type
    if kind == "path":
        value = default.try_compute(lambda: convert(default.value(), param))
    elif isinstance(tree, Scalar) and kind != "json":
        value = default.try_compute(partial(from_text, tree.text, kind))
    else:
        value = default.try_compute(partial(conform, default.value(), kind))
    param.default = ABSENT if value is None else value
    return param

"""Writes the whole source of a pipeline: its parameters, settings, graph and outputs."""

from __future__ import annotations

import inspect
import json
import os
import re
from typing import Any

from refloat.steps.decorators import OF_RUN, SETTINGS, Definition
from refloat.steps.errors import Mistake, calling_place
from refloat.steps.futures import Future
from refloat.steps.ordering import gates_named_by
from refloat.steps.plain import artifact, is_path, is_plain, keep
from refloat.steps.tracing import Graph, Trace

_TYPES = {
    "str": "str", "int": "int", "float": "float", "bool": "bool", "list": "list", "List": "list",
    "dict": "map", "Dict": "map", "Path": "path", "PosixPath": "path",
}  # fmt: skip


def write_source(
    definition: Definition, given: dict[str, Any], trace: Trace, *, keeps_text: bool
) -> str:
    """The source of a pipeline, or of one that has only this task.

    `given` are the values of its parameters. Those that JSON cannot hold go into `trace.given`, and
    with `keeps_text` so does text, which would otherwise be parsed as if it had been typed.
    """
    inner = inspect.unwrap(definition.function)
    code = getattr(inner, "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else calling_place()
    trace.note_line("", place)
    args, kwargs = [], {}
    for name, parameter in inspect.signature(definition.function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise Mistake(f"a run has no way to fill *{name}", "Name each parameter.", place)
        _declare(parameter, given, trace, keeps_text, place)
        future = Future(f"params['{name}']", f"the parameter {name}", None)
        if parameter.kind is parameter.POSITIONAL_ONLY:
            args.append(future)
        else:
            kwargs[name] = future
    graph = Graph(trace)
    document: dict[str, Any] = {"name": definition.name}
    if not definition.is_pipeline:
        value = graph.add_call(definition, args, kwargs)
    else:
        for name in definition.options.keys() & {"after", "allow_failure", "search", "when"}:
            fix = "It is for a pipeline that another one calls."
            raise Mistake(f"a whole run has no `{name}`", fix, definition.places[name])
        graph.add_options(document, definition, (*OF_RUN, "description", "parallelism"), "")
        graph.add_options(document.setdefault("defaults", {}), definition, SETTINGS, "defaults.")
        value = graph.trace(definition, args, kwargs)
        trace.python["spreads"] = bool(definition.options.get("dynamic"))
    is_named = type(value) is dict and all(type(key) is str for key in value)
    named = value if is_named else {} if value is None else {"result": value}
    outputs = {name: graph.value(each, f"the output {name}") for name, each in named.items()}
    return trace.source(document | {"tasks": graph.tasks, "outputs": outputs})


def _declare(
    parameter: inspect.Parameter,
    given: dict[str, Any],
    trace: Trace,
    keeps_text: bool,
    place: tuple[str, int],
) -> None:
    name, default = parameter.name, parameter.default
    declared = trace.params[name] = {"type": _declared_type(parameter)}
    value = given.get(name, default)
    if is_path(value) and declared["type"] != "path":
        if declared["type"] != "str":
            raise Mistake(f"{name} is given a Path", f"Annotate it: `{name}: Path`.", place)
    elif name in given and not is_path(value):
        if not is_plain(value) or (value is None and default is not None):
            declared["type"] = "json"
            trace.given[name] = trace.constant(value, f"the parameter {name}")
        elif keeps_text and type(value) is str and declared["type"] == "json":
            trace.given[name] = json.dumps(value)
    if default is parameter.empty:
        return
    if default is None:
        trace.python["optional"].append(name)
    elif declared["type"] == "path":
        is_uri = "://" in str(default)
        declared["default"] = str(default) if is_uri else os.path.abspath(default)
        if name not in given and not is_uri:
            trace.given[name] = artifact(declared["default"], {})
    elif is_plain(default):
        declared["default"] = default
    elif not (found := trace.constant(default, f"the default of {name}"))["uri"]:
        declared["default"] = found
    elif name not in given:
        trace.given[name] = found


def plan(function: Any, args: Any, kwargs: dict[str, Any], codebase: str, folder: str) -> Any:
    """Call a dynamic pipeline with real values, and return its source and that one's parameters."""
    trace = Trace(codebase, os.path.join(folder, "pickles"), "__main__")
    code = inspect.unwrap(function).__code__
    trace.note_line("", (code.co_filename, code.co_firstlineno))
    graph, known_gates = Graph(trace), gates_named_by(function)
    result = graph.value(graph.call(function, args, kwargs), "the pipeline's result")
    for name, value in trace.given.items():
        if "python" not in value["metadata"]:
            value["uri"] = keep(value["uri"], os.path.join(folder, name))
    outputs = {"result": result, **graph.ordering.outputs_of_dynamic(known_gates)}
    source = trace.source({"tasks": graph.tasks, "outputs": outputs})
    return {"source": source, "params": trace.given}


def _declared_type(parameter: inspect.Parameter) -> str:
    """The type by the annotation, or else by the default. `json` takes any value."""
    annotation, default = parameter.annotation, parameter.default
    has_default = default is not parameter.empty and default is not None
    if has_default and not (is_plain(default) or is_path(default)):
        return "json"
    if annotation is parameter.empty:
        return _TYPES.get(type(default).__name__, "json") if has_default else "json"
    # The annotation is read as text, because it may be text, and name what is not imported.
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"^(?:typing\.)?Optional\[(.*)\]$", r"\1", text)
    text = re.sub(r"^None \| | \| None$", "", text)
    name = re.fullmatch(r"(?:\w+\.)*(\w+)(?:\[.*\])?", text)
    kind = _TYPES.get(name[1], "json") if name else "json"
    return "path" if kind == "json" and is_path(default) else kind

"""Resolves where a task's inputs, and a DAG's outputs, come from.

A task sees only its siblings and its own DAG's inputs. The SDK passes an outer value down through
each nested DAG as an input named `pipelinechannel--…`, which it calls a channel. It sometimes
leaves a channel out, or passes one that does not exist, and this module makes up for both.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import check_json, whole_numbers
from refloat.documents.fields import Place
from refloat.plan.terms import (
    ABSENT,
    NOTHING,
    Constant,
    Convert,
    FirstOf,
    IfPresent,
    Join,
    MapOf,
    Read,
    Term,
    apply,
)
from refloat_compiler.frontends.common.fields import child, entries, text
from refloat_compiler.frontends.common.params import Param
from refloat_compiler.frontends.kfp import macros, placeholders
from refloat_compiler.frontends.kfp.definitions import RECOMPILE, Definitions, Dialect, typed
from refloat_compiler.frontends.kfp.markers import ARGO_VARIABLE, CHANNEL

_ITEM: Final = "loop-item"
"""Part of the SDK's name for each value that comes from a loop's item."""
_SOURCES: Final = (
    "runtimeValue",
    "componentInputParameter",
    "taskOutputParameter",
    "taskFinalStatus",
)
_SELECTOR: Final = re.compile(r"""parseJson\(string_value\)((?:\[(?:"[^"]*"|'[^']*')\])+)""")
_KEY: Final = re.compile(r"""'[^']*'|"[^"]*\"""")
_IN_SUBMITTED_VALUES: Final = re.compile(ARGO_VARIABLE)
_UNKNOWN_ERROR: Final = 2
"""The gRPC status code UNKNOWN, which is the code of each failure in a final status."""


@dataclass
class Scope:
    """What the tasks of one DAG can read: its inputs, and each other's outputs."""

    dialect: Dialect
    job: placeholders.RunPlaceholders
    inputs: Definitions
    outputs: dict[str, Definitions]
    """The outputs of each task in the DAG."""
    outer: "Scope | None"
    """The scope of the DAG around this one."""
    values: Mapping[str, Json]
    """The values of the pipeline's static parameters."""
    success_state: Callable[[str], str]
    """Given a task's name, the word for success that it expects in a final status."""

    @property
    def is_root(self) -> bool:
        return self.outer is None

    def task_inputs(
        self, task: str, place: Place, declared: Definitions, *, is_dag: bool
    ) -> dict[str, Term]:
        """The terms for a task's inputs, with their declared types and their defaults."""
        if given := child(place, "inputs"):
            given.fields(("parameters", "artifacts"))
        params = {
            name: param
            for name, param in declared.parameters.items()
            if not (is_dag and name.startswith(CHANNEL))
        }
        terms = self._parameters(task, self._sources(place, "parameters"), params)
        for name, source in self._sources(place, "artifacts").items():
            fields = source.fields(("taskOutputArtifact", "componentInputArtifact"))
            if origin := fields.get("taskOutputArtifact"):
                terms[name] = self.output_of(origin, "producerTask", "artifacts")
            else:
                terms[name] = Read(address=("params", text(source, "componentInputArtifact")))
        required = [name for name, param in params.items() if param.required]
        required += (name for name, artifact in declared.artifacts.items() if not artifact.optional)
        for name in required:
            if name not in terms and not (is_dag and name.startswith(CHANNEL)):
                place.problem(f"the input {quote(name)} has no value", "Pass it in the pipeline.")
        for name, param in params.items():
            default = self._default(task, place, param)
            if name in terms or default is not None:
                terms[name] = _as_declared(terms.get(name), param, default)
        return dict(sorted(terms.items()))

    def unpassed_value(self, name: str) -> Term:
        """The term for a value that a nested DAG reads and the SDK left out, as with f-strings."""
        return self._local_value(name) or Read(address=("params", name))

    def outer_value(self, name: str) -> Term:
        """The term for a value that a task names in its text, from this DAG or one around it."""
        item, _, key = name.rpartition("-subvar-")
        if item and not key.endswith(f"-{_ITEM}"):
            return _fields(self.outer_value(item), [key])
        scope: Scope | None = self
        while scope is not None:
            if name in scope.inputs.parameters or scope._local_value(name):
                return self.unpassed_value(name)
            scope = scope.outer
        message = f"the value of {quote(name.removeprefix(CHANNEL))} is not in this task's reach"
        raise Invalid(message, "Pass it to the component as an input.")

    def _local_value(self, name: str) -> Term | None:
        """The output of a sibling, or the input of this DAG, that a channel's name refers to."""
        plain = name.removeprefix(CHANNEL)
        for task, outputs in self.outputs.items():
            key = plain.removeprefix(f"{task}-")
            if key != plain and (key in outputs.parameters or key in outputs.artifacts):
                return Read(address=("tasks", task, "outputs", key))
        if self.is_root and plain in self.inputs.parameters:
            return self._root_parameter("", plain)
        is_own = plain in self.inputs.parameters or plain in self.inputs.artifacts
        return Read(address=("params", plain)) if is_own else None

    def _sources(self, task: Place, group: str) -> dict[str, Place]:
        """A task's `parameters` or `artifacts`, without those that cannot exist.

        The SDK may pass a DAG the items of the loops inside it, as if they came from outside.
        """
        return {
            name: source
            for name, source in entries(task, "inputs", group).items()
            if not (
                name.startswith(CHANNEL) and _ITEM in name and self._is_unresolvable(source, group)
            )
        }

    def _is_unresolvable(self, source: Place, group: str) -> bool:
        kind = "Artifact" if group == "artifacts" else "Parameter"
        if origin := child(source, f"taskOutput{kind}"):
            known = getattr(self.outputs.get(text(origin, "producerTask")), group, ())
            return text(origin, f"output{kind}Key") not in known
        own = text(source, f"componentInput{kind}")
        return self.is_root and own not in getattr(self.inputs, group)

    def _parameters(
        self, task: str, sources: dict[str, Place], params: dict[str, Param]
    ) -> dict[str, Term]:
        channels = {name: self.channel(task, source) for name, source in sources.items()}
        terms = {name: term for name, term in channels.items() if term is not None}
        # An f-string compiles to a constant that names other inputs of the same task, so such
        # constants are read last.
        constants = [name for name in sources if name not in terms]
        for name in sorted(constants, key=lambda name: "{{$.inputs" in repr(sources[name].tree)):
            terms[name] = self.constant(task, sources[name], params.get(name), terms)
        return terms

    def _default(self, task: str, place: Place, param: Param) -> Term | None:
        if param.default is ABSENT:
            return None
        return place.try_compute(lambda: self.expand(param.default, task, {}))

    def output_of(self, place: Place, producer_field: str, group: str) -> Term:
        """The term for the output that `place` names. `group` is "parameters" or "artifacts"."""
        key_field = "outputArtifactKey" if group == "artifacts" else "outputParameterKey"
        place.fields((producer_field, key_field))
        task, key = text(place, producer_field), text(place, key_field)
        if not self.has_task(task, place):
            return ""
        if key not in (known := getattr(self.outputs[task], group)):
            place.problem(f"{task} has no output {quote(key)}", suggest(key, known, "outputs"))
        return Read(address=("tasks", task, "outputs", key))

    def has_task(self, task: str, place: Place) -> bool:
        if task not in self.outputs:
            place.problem(f"there is no task {quote(task)}", suggest(task, self.outputs, "tasks"))
        return task in self.outputs

    def channel(self, task: str, source: Place) -> Term | None:
        """The term for an input that comes from a task or from the DAG. None for a constant."""
        fields = source.fields((*_SOURCES, "parameterExpressionSelector"))
        term: Term
        if origin := fields.get("taskOutputParameter"):
            producer, key = text(origin, "producerTask"), text(origin, "outputParameterKey")
            name = f"{CHANNEL}{producer}-{key}"
            if not self.is_root and (name in self.inputs.parameters or _ITEM in key):
                term = self._nested_input(name)
            else:
                term = self.output_of(origin, "producerTask", "parameters")
        elif origin := fields.get("componentInputParameter"):
            term = self._own_input(task, origin)
        elif origin := fields.get("taskFinalStatus"):
            producer = text(origin, "producerTask")
            term = self._final_status(producer, task) if self.has_task(producer, origin) else ""
        else:
            return None
        return _selected(term, fields.get("parameterExpressionSelector"))

    def constant(
        self, task: str, source: Place, param: Param | None, inputs: Mapping[str, Term]
    ) -> Term:
        runtime = source.entries().get("runtimeValue")
        fields = runtime.fields(("constant", "constantValue")) if runtime else {}
        old = list(entries(fields.get("constantValue")).values())
        if (written := fields.get("constant") or (old[0] if old else None)) is None:
            return Constant(value=None)

        def read() -> Term:
            value = whole_numbers(check_json(self.dialect.value(written)))
            if selector := child(source, "parameterExpressionSelector"):
                return _selected(self.expand(value, task, inputs), selector)
            if value is None or param is None or placeholders.has_placeholder(value):
                return self.expand(value, task, inputs)
            return Constant(value=typed(value, param))

        return written.try_compute(read) or ""

    def expand(
        self,
        value: Json,
        task: str,
        inputs: Mapping[str, Term],
        pattern: re.Pattern[str] = placeholders.PLACEHOLDER,
    ) -> Term:
        """The term for a value with placeholders at any depth, for other inputs or the run."""

        def resolve(inside: str) -> Term:
            name = placeholders.input_parameter(inside) or ""
            if name not in inputs and not name.startswith(CHANNEL):
                return self.job.get(inside, task) or placeholders.unknown_placeholder(inside)
            term = inputs[name] if name in inputs else self.outer_value(name)
            return FirstOf(options=[Convert(term=term, to="whole"), "null"])

        if not placeholders.has_placeholder(value, pattern):
            return Constant(value=value)
        if isinstance(value, str):
            return placeholders.substitute(value, resolve, pattern)
        parts = (
            [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
        )
        terms = (self.expand(part, task, inputs, pattern) for part in parts)
        return apply("map" if isinstance(value, dict) else "list", *terms)

    def _own_input(self, task: str, place: Place) -> Term:
        name, known = text(place), self.inputs.parameters
        if not self.is_root:
            return self._nested_input(name)
        if place.choice(known, "pipeline's parameters") is None:
            return Read(address=("params", ""))
        return place.try_compute(lambda: self._root_parameter(task, name)) or ""

    def _root_parameter(self, task: str, name: str) -> Term:
        """The term for a parameter of the pipeline, with the placeholders in its value filled.

        In a default every placeholder is filled, and in a submitted value only Argo's variables
        and KFP's macros are.
        """
        given, default = Read(address=("params", name)), self.inputs.parameters[name].default
        value = self.values.get(name, default)
        pattern = placeholders.PLACEHOLDER if value == default else _IN_SUBMITTED_VALUES
        is_submitted = isinstance(value, str) and self.inputs.parameters[name].given is not None
        has_macros = is_submitted and macros.MACRO.search(value)
        if not (has_macros or placeholders.has_placeholder(value, pattern)):
            return given
        if CHANNEL in repr(value) or "{{channel:" in repr(value):
            # A value that names a parameter is left as it is, because it might name itself.
            return given
        is_same = apply("or_null", apply("compare", given, "==", Constant(value=value)))
        expand = partial(self.expand, task=task, inputs={}, pattern=pattern)
        filled = macros.fill(value, expand) if has_macros else expand(value)
        return IfPresent(test=is_same, then=filled, otherwise=given)

    def _nested_input(self, name: str) -> Term:
        """The term for an input of a nested DAG.

        Kubernetes settings may use the value's outer name, without the channel's prefix.
        """
        known = self.inputs.parameters
        if name not in known and (CHANNEL + name in known or _ITEM in name):
            name = CHANNEL + name.removeprefix(CHANNEL)
        # An f-string names a field of a loop's item as if it were an input of its own. Nothing
        # passes such an input, so the field is read from the item.
        item, _, key = name.rpartition("-subvar-")
        if item and not key.endswith(f"-{_ITEM}"):
            return _fields(self._nested_input(item), [key])
        return Read(address=("params", name))

    def _final_status(self, task: str, reader: str) -> Term:
        """The PipelineTaskFinalStatus of `task`, as the exit task `reader` gets it."""
        success = self.success_state(reader)
        states = {"succeeded": success, "skipped": success, "cancelled": "CANCELLED"}
        failure = Read(address=("tasks", task, "failure"))
        ended = apply("field", Constant(value=states), Read(address=("tasks", task, "state")))
        error: dict[str, Term] = {
            "code": Constant(value=_UNKNOWN_ERROR),
            "message": Join(
                parts=[apply("field", failure, "node_id"), ": ", apply("field", failure, "message")]
            ),
        }
        status: dict[str, Term] = {
            "state": IfPresent(test=failure, then="FAILED", otherwise=ended),
            "pipelineJobResourceName": self.job.get(".pipeline_job_resource_name", task) or "",
            "pipelineTaskName": task,
            "error": IfPresent(test=failure, then=MapOf(entries=error), otherwise=NOTHING),
        }
        return MapOf(entries=status)


def _selected(term: Term, selector: Place | None) -> Term:
    """Apply a `parameterExpressionSelector`, which picks a field out of the value."""

    def read(expression: str) -> list[str]:
        if (found := _SELECTOR.fullmatch(expression)) is None:
            raise Invalid(
                f"the selector {quote(expression)} is not one that the SDK writes", RECOMPILE
            )
        return [key[1:-1] for key in _KEY.findall(found[1])]

    return _fields(term, (selector and selector.read(read)) or [])


def _fields(term: Term, keys: list[str]) -> Term:
    for key in keys:
        term = apply("field", apply("parsed", term), key)
    return term


def _as_declared(term: Term | None, param: Param, default: Term | None) -> Term:
    """An input as its component sees it: converted to its type, and its default if it is null."""
    if isinstance(term, Constant) and term.value is not None:
        return term
    options: list[Term] = []
    if term is not None and param.type != "path":
        options.append(Convert(term=Convert(term=term, to="whole"), to=param.type))
    return FirstOf(options=options if default is None else [*options, default])

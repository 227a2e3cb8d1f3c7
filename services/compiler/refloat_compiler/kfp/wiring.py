"""Where a task's inputs, and the pipeline's outputs, come from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from refloat.model import Json
from refloat.problems import Invalid, quote, suggest
from refloat.reader import Place
from refloat.terms import (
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
from refloat.values import check_json, whole_numbers
from refloat_compiler.kfp import placeholders
from refloat_compiler.kfp.definitions import (
    RECOMPILE,
    Definitions,
    Dialect,
    child,
    entries,
    text,
    typed,
)
from refloat_compiler.params import Param

CHANNEL: Final = "pipelinechannel--"
"""How the SDK names a value that it threads into a nested DAG. Its declared type may be wrong."""
_SOURCES: Final = (
    "runtimeValue",
    "componentInputParameter",
    "taskOutputParameter",
    "taskFinalStatus",
)
_SELECTOR: Final = re.compile(r"""parseJson\(string_value\)((?:\[(?:"[^"]*"|'[^']*')\])+)""")
_KEY: Final = re.compile(r"""'[^']*'|"[^"]*\"""")
_STATES: Final = {"succeeded": "SUCCEEDED", "skipped": "SUCCEEDED", "cancelled": "CANCELLED"}
_UNKNOWN_ERROR: Final = 2
"""Of gRPC's status codes."""


@dataclass
class Wiring:
    """What the tasks of one DAG can read: its inputs, and each other's outputs."""

    dialect: Dialect
    job: placeholders.JobFacts
    inputs: Definitions
    outputs: dict[str, Definitions]
    is_root: bool

    def task_inputs(
        self, task: str, place: Place, declared: Definitions, *, is_dag: bool
    ) -> dict[str, Term]:
        if given := child(place, "inputs"):
            given.fields(("parameters", "artifacts"))
        sources = entries(place, "inputs", "parameters")
        channels = {name: self.channel(source) for name, source in sources.items()}
        terms = {name: term for name, term in channels.items() if term is not None}
        # A constant may name another input of the same task: that is how an f-string compiles.
        known = dict(terms)
        for name, source in sources.items():
            if channels[name] is None and "{{$.inputs" not in repr(source.tree):
                param = (
                    None if is_dag and name.startswith(CHANNEL) else declared.parameters.get(name)
                )
                known[name] = terms[name] = self.constant(task, source, param, known)
        for name in sources.keys() - terms.keys():
            terms[name] = self.constant(task, sources[name], declared.parameters.get(name), known)
        for name, source in entries(place, "inputs", "artifacts").items():
            fields = source.fields(("taskOutputArtifact", "componentInputArtifact"))
            if origin := fields.get("taskOutputArtifact"):
                terms[name] = self.output_of(origin, "producerTask", "artifacts")
            else:
                terms[name] = Read(address=("params", text(source, "componentInputArtifact")))
        required = [name for name, param in declared.parameters.items() if param.required]
        required += (name for name, artifact in declared.artifacts.items() if not artifact.optional)
        for name in required:
            if name not in terms and not (is_dag and name.startswith(CHANNEL)):
                place.problem(f"the input {quote(name)} has no value", "Pass it in the pipeline.")
        for name, param in declared.parameters.items():
            if not (is_dag and name.startswith(CHANNEL)) and (
                name in terms or param.default is not ABSENT
            ):
                terms[name] = _as_declared(terms.get(name), param)
        return dict(sorted(terms.items()))

    def output_of(self, place: Place, producer_field: str, group: str) -> Term:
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

    def channel(self, source: Place) -> Term | None:
        """The term for a value that comes from elsewhere. None for a constant."""
        fields = source.fields((*_SOURCES, "parameterExpressionSelector"))
        term: Term
        if origin := fields.get("taskOutputParameter"):
            term = self.output_of(origin, "producerTask", "parameters")
        elif origin := fields.get("componentInputParameter"):
            term = Read(address=("params", self._own_input(origin)))
        elif origin := fields.get("taskFinalStatus"):
            task = text(origin, "producerTask")
            term = self._final_status(task) if self.has_task(task, origin) else ""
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
            if value is None or param is None or "{{$" in repr(value):
                return self.expand(value, task, inputs)
            return Constant(value=typed(value, param))

        return written.attempt(read) or ""

    def expand(self, value: Json, task: str, inputs: Mapping[str, Term]) -> Term:
        """A value with placeholders anywhere in it, for other inputs or the run's facts."""

        def resolve(inside: str) -> Term:
            if (name := placeholders.input_parameter(inside)) is None or name not in inputs:
                return self.job.get(inside, task) or placeholders.unknown(inside)
            return FirstOf(options=[Convert(term=inputs[name], to="whole"), "null"])

        if "{{$" not in repr(value):
            return Constant(value=value)
        if isinstance(value, str):
            return placeholders.substitute(value, resolve)
        parts = (
            [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
        )
        terms = (self.expand(part, task, inputs) for part in parts)
        return apply("map" if isinstance(value, dict) else "list", *terms)

    def _own_input(self, place: Place) -> str:
        if self.is_root:
            return place.choice(self.inputs.parameters, "pipeline's parameters") or ""
        name = text(place)
        # In Kubernetes settings the SDK may give the name that the value has outside this DAG.
        threaded = name not in self.inputs.parameters and CHANNEL + name in self.inputs.parameters
        return CHANNEL + name if threaded else name

    def _final_status(self, task: str) -> Term:
        failure = Read(address=("tasks", task, "failure"))
        ended = apply("field", Constant(value=_STATES), Read(address=("tasks", task, "state")))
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
    def read(expression: str) -> list[str]:
        if (found := _SELECTOR.fullmatch(expression)) is None:
            raise Invalid(
                f"the selector {quote(expression)} is not one that the SDK writes", RECOMPILE
            )
        return [key[1:-1] for key in _KEY.findall(found[1])]

    for key in (selector and selector.read(read)) or ():
        term = apply("field", apply("parsed", term), key)
    return term


def _as_declared(term: Term | None, param: Param) -> Term:
    """An input as its component sees it: of its type, and with its default if it is null."""
    if isinstance(term, Constant) and term.value is not None:
        return term
    options: list[Term] = []
    if term is not None and param.type != "path":
        options.append(Convert(term=Convert(term=term, to="whole"), to=param.type))
    if param.default is not ABSENT:
        options.append(Constant(value=param.default))
    elif (
        param.type == "list"
        and isinstance(term, Read)
        and term.address[-1].startswith(CHANNEL)
        and param.required
    ):
        options.append(Constant(value=[]))  # It is collected from a loop that was skipped.
    return FirstOf(options=options)

"""Where a task's inputs, and the pipeline's outputs, come from."""

from dataclasses import dataclass

from refloat.model import Json
from refloat.problems import quote, suggest
from refloat.reader import Place
from refloat.terms import ABSENT, Constant, Convert, FirstOf, ListOf, MapOf, Read, Term
from refloat.values import check_json, whole_numbers
from refloat_compiler.kfp import placeholders
from refloat_compiler.kfp.definitions import NOT_YET, Definitions, Dialect, entries, text, typed
from refloat_compiler.params import Param


@dataclass
class Wiring:
    """What the tasks of one DAG can read: its inputs, and each other's outputs."""

    dialect: Dialect
    inputs: Definitions
    outputs: dict[str, Definitions]

    def task_inputs(self, task: str, place: Place, declared: Definitions) -> dict[str, Term]:
        sources = entries(place, "inputs", "parameters")
        channels = {name: self._channel(source) for name, source in sources.items()}
        terms = {name: term for name, term in channels.items() if term is not None}
        # A constant may name another input of the same task: that is how an f-string compiles.
        known = dict(terms)
        for name, source in sources.items():
            if channels[name] is None:
                param = declared.parameters.get(name)
                terms[name] = self._constant(task, source, param, known)
        for name, param in declared.parameters.items():
            if name in terms or param.default is not ABSENT:
                terms[name] = _as_declared(terms.get(name), param)
            elif param.required:
                place.problem(f"the input {quote(name)} has no value", "Pass it in the pipeline.")
        for name, source in entries(place, "inputs", "artifacts").items():
            fields = source.fields(("taskOutputArtifact",), {"componentInputArtifact": NOT_YET})
            if origin := fields.get("taskOutputArtifact"):
                terms[name] = self.output_of(origin, "producerTask", "artifacts")
        for name, artifact in declared.artifacts.items():
            if name not in entries(place, "inputs", "artifacts") and not artifact.optional:
                place.problem(f"the input {quote(name)} has no value", "Pass it in the pipeline.")
        return terms

    def output_of(self, place: Place, producer_field: str, group: str) -> Term:
        key_field = "outputArtifactKey" if group == "artifacts" else "outputParameterKey"
        place.fields((producer_field, key_field))
        task, key = text(place, producer_field), text(place, key_field)
        if task not in self.outputs:
            place.problem(f"there is no task {quote(task)}", suggest(task, self.outputs, "tasks"))
            return ""
        if key not in (known := getattr(self.outputs[task], group)):
            place.problem(f"{task} has no output {quote(key)}", suggest(key, known, "outputs"))
        return Read(address=("tasks", task, "outputs", key))

    def _channel(self, source: Place) -> Term | None:
        """The term for a value that comes from elsewhere. None for a constant."""
        fields = source.fields(
            ("runtimeValue", "componentInputParameter", "taskOutputParameter"),
            dict.fromkeys(("taskFinalStatus", "parameterExpressionSelector"), NOT_YET),
        )
        if origin := fields.get("taskOutputParameter"):
            return self.output_of(origin, "producerTask", "parameters")
        if origin := fields.get("componentInputParameter"):
            name = origin.choice(self.inputs.parameters, "pipeline's parameters")
            return Read(address=("params", name or ""))
        return None

    def _constant(
        self, task: str, source: Place, param: Param | None, channels: dict[str, Term]
    ) -> Term:
        def resolve(inside: str) -> Term:
            if (name := placeholders.input_parameter(inside)) is None or name not in channels:
                return placeholders.job_fact(inside, task) or placeholders.unknown(inside)
            return FirstOf(options=[Convert(term=channels[name], to="whole"), "null"])

        def expand(value: Json) -> Term:
            if "{{$" not in repr(value):
                return Constant(value=value)
            if isinstance(value, dict):
                return MapOf(entries={key: expand(item) for key, item in value.items()})
            if isinstance(value, list):
                return ListOf(items=[expand(item) for item in value])
            return placeholders.substitute(value, resolve)

        def read() -> Term:
            value = whole_numbers(check_json(self.dialect.value(written)))
            if value is None or param is None or "{{$" in repr(value):
                return expand(value)
            return Constant(value=typed(value, param.type))

        runtime = source.entries().get("runtimeValue")
        fields = runtime.fields(("constant", "constantValue")) if runtime else {}
        old = list(entries(fields.get("constantValue")).values())
        if (found := fields.get("constant") or (old[0] if old else None)) is None:
            return Constant(value=None)
        written = found
        return written.attempt(read) or ""


def _as_declared(term: Term | None, param: Param) -> Term:
    """An input as its component sees it: of its type, and with its default if it is null."""
    if isinstance(term, Constant) and term.value is not None:
        return term
    options: list[Term] = []
    if term is not None:
        options.append(Convert(term=Convert(term=term, to="whole"), to=param.type))
    if param.default is not ABSENT:
        options.append(Constant(value=param.default))
    return FirstOf(options=options)

"""Turns KFP's `{{$…}}` placeholders into terms.

Text is parsed once, before any value is known, so a value that looks like a placeholder is never
expanded. In this module, `inside` is the text between `{{$` and `}}`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from pydantic_core import from_json

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.plan.terms import (
    NOTHING,
    Constant,
    Convert,
    Each,
    FirstOf,
    IfPresent,
    Join,
    ListOf,
    MapOf,
    Read,
    Term,
    apply,
)
from refloat_compiler.frontends.kfp import markers
from refloat_compiler.frontends.kfp.definitions import Definitions
from refloat_compiler.frontends.kfp.imported_uris import imported_uri

REPORT: Final = "executor_output.json"
TASK_UUID: Final = apply(
    "uuid", Join(parts=[Read(address=("run", "uid")), Read(address=("node", "id"))])
)
PLACEHOLDER: Final = re.compile(r"\{\{\$(?P<inside>\.[^{}]*)?\}\}|" + markers.MARKER)
_KEY: Final = r"""\[['"]([^\]]*)['"]\]"""
_FIELD: Final = re.compile(
    rf"\.(inputs|outputs)\.(parameters|artifacts){_KEY}(?:\.(\w+)(?:{_KEY})?)?"
)


def substitute(
    text: str, resolve: Callable[[str], Term], pattern: re.Pattern[str] = PLACEHOLDER
) -> Term:
    """`text` with each placeholder replaced by the term that `resolve` gives for its inside."""
    parts: list[Term] = []
    position = 0
    for found in pattern.finditer(text):
        is_kfp_placeholder = found[0].startswith("{{$")
        inside = (found["inside"] or "") if is_kfp_placeholder else markers.as_placeholder(found)
        parts += [text[position : found.start()], resolve(inside)]
        position = found.end()
    return Join(parts=[part for part in (*parts, text[position:]) if part != ""]) if parts else text


def has_placeholder(value: Json, pattern: re.Pattern[str] = PLACEHOLDER) -> bool:
    """Whether there is a placeholder anywhere in `value`."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return any(has_placeholder(item, pattern) for item in value)
    return isinstance(value, str) and pattern.search(value) is not None


@dataclass
class RunPlaceholders:
    """The placeholders that describe the run (KFP's "job"), as terms in a graph's scope."""

    root: str
    workspace: str | None
    own_paths: list[Term] = field(default_factory=list)
    """The workspace's fixed path, if the pipeline spells it out and runs without pods. A process
    then needs a sandbox to find the workspace there."""

    def get(self, inside: str, task: str) -> Term | None:
        """The term for a placeholder in the task `task`, or None if it is not about the run."""
        if inside == ".workspace_path" and self.workspace is None:
            fix = "Give the pipeline a dsl.PipelineConfig with a workspace."
            raise Invalid("the workspace is used, but the pipeline has none", fix)
        run = {key: Read(address=("run", key)) for key in ("id", "uid", "name", "started_at")}
        facts: dict[str, Term | None] = {
            ".pipeline_job_name": run["id"],
            ".pipeline_job_resource_name": Join(parts=[run["name"], "-", run["id"]]),
            ".pipeline_job_uuid": apply("uuid", run["uid"]),
            ".pipeline_job_create_time_utc": run["started_at"],
            ".pipeline_job_schedule_time_utc": Read(address=("run", "scheduled_at")),
            ".pipeline_task_name": task,
            ".pipeline_task_uuid": TASK_UUID,
            ".pipeline_root": self.root,
            ".workspace_path": self.workspace,
        }
        return facts.get(inside)


def input_parameter(inside: str) -> str | None:
    """The name in a placeholder for an input parameter, or None for any other placeholder."""
    found = _FIELD.fullmatch(inside)
    return found[3] if found and found.group(1, 2, 4) == ("inputs", "parameters", None) else None


def unknown_placeholder(inside: str) -> Term:
    """Leave an unknown placeholder as text, as KFP does, because it may be a Go template."""
    text = "{{$" + inside + "}}"
    if re.match(r"\.(json_escape|pipeline_google_cloud|pipeline_service_account)", inside):
        raise Invalid(
            f"the placeholder {quote(text)} is Vertex AI's own", "Pass the value as a parameter."
        )
    return text


@dataclass
class Placeholders:
    """The placeholders of one task's container, as terms in its attempt's scope."""

    task: str
    job: RunPlaceholders
    declared: Definitions
    """The inputs that the component declares."""
    outputs: Definitions
    inputs: dict[str, Term]
    """The node's inputs. A value of the run is added when a placeholder needs it."""
    outer_value: Callable[[str], Term]
    """Finds a value of the pipeline that the task's text names, though the SDK passes no such
    input."""
    opened: set[str] = field(default_factory=set)
    """The input artifacts whose paths the container is given."""
    has_local_uris: bool = False
    """Whether an input from another bucket gets the path of its local copy as its `uri`."""
    attempt_values: dict[str, Term] = field(default_factory=dict)
    """The terms for parameters that only the attempt can evaluate. They replace the node's
    inputs."""

    def argument(self, text: str) -> Term:
        """The term for an item of `command` or `args`.

        The item may be the JSON of a `Concat` or an `IfPresent`, and give any number of arguments.
        """
        if re.match(r'\{\s*"(Concat|IfPresent)"', text):
            try:
                return ListOf(items=self._structure(from_json(text)))
            except Invalid:
                raise
            except (ValueError, KeyError, TypeError):
                # The text only begins like such JSON, so it is read as ordinary text.
                pass
        return self.text(text)

    def text(self, text: str) -> Term:
        return substitute(text, self._resolve)

    def _structure(self, value: Json, only_if: Callable[[Term], Term] = lambda t: t) -> list[Term]:
        """The arguments in a `Concat` or an `IfPresent`.

        `only_if` wraps a term so that it is absent unless the conditions around it hold.
        """
        if isinstance(value, list):
            return [term for item in value for term in self._structure(item, only_if)]
        if not isinstance(value, dict):
            return [only_if(self.text(str(value)))]
        if "Concat" in value:
            parts = self._structure(value["Concat"])
            return [only_if(Join(parts=[FirstOf(options=[part, ""]) for part in parts]))]
        spec = value["IfPresent"]
        test = Read(address=("inputs", spec["InputName"]))
        then = self._structure(
            spec["Then"], lambda t: only_if(IfPresent(test=test, then=t, otherwise=NOTHING))
        )
        otherwise = self._structure(
            spec.get("Else", []), lambda t: only_if(IfPresent(test=test, then=NOTHING, otherwise=t))
        )
        return then + otherwise

    def _resolve(self, inside: str) -> Term:
        if not inside:
            self.opened |= self.declared.artifacts.keys()
            return self._executor_input()
        if inside == ".outputs.output_file":
            return Read(address=("attempt", "report"))
        if (fact := self.job.get(inside, self.task)) is not None:
            self.inputs[f"${inside}"] = fact
            return Read(address=("inputs", f"${inside}"))
        if (found := _FIELD.fullmatch(inside)) is None:
            return unknown_placeholder(inside)
        side, group, name, attribute, key = found.groups()
        if input_parameter(inside) and name.startswith(markers.CHANNEL) and name not in self.inputs:
            self.inputs[name] = self.outer_value(name)
        if not self._is_declared(side, group, name):
            return unknown_placeholder(inside)
        if (side, group) == ("inputs", "artifacts") and attribute in ("path", None):
            self.opened.add(name)
        match side, group, attribute:
            case "inputs", "parameters", None:
                value = Convert(term=self._parameter(name), to="whole")
                return FirstOf(options=[value, "null"])
            case "outputs", "parameters", "output_file":
                return Read(address=("outputs", name))
            case "inputs", "artifacts", "uri" if name in self.inputs and not self.has_local_uris:
                uri = imported_uri(name, self.inputs)
                return FirstOf(options=[uri, Read(address=(side, name)), ""])
            case _, "artifacts", "uri" | "path":
                return FirstOf(options=[Read(address=(side, name)), ""])
            case _, "artifacts", "metadata":
                metadata = _metadata(side, name, key)
                return FirstOf(options=[Convert(term=metadata, to="whole"), ""])
            case _, "artifacts", None:
                return FirstOf(options=[self._artifacts(side, name), "[]"])
        return unknown_placeholder(inside)

    def _parameter(self, name: str) -> Term:
        return self.attempt_values.get(name) or Read(address=("inputs", name))

    def _is_declared(self, side: str, group: str, name: str) -> bool:
        known = {*getattr(self.outputs if side == "outputs" else self.declared, group)}
        known |= self.inputs.keys() if side == "inputs" else set()
        return name in known

    def _artifacts(self, side: str, name: str) -> Term:
        """The list of artifacts that the SDK's executor expects, with local paths as their URIs."""
        declared = (self.declared if side == "inputs" else self.outputs).artifacts.get(name)
        record: dict[str, Term] = {"type": Constant(value=declared.type if declared else {})}
        if side == "outputs":
            record |= {
                "name": name,
                "uri": Read(address=(side, name)),
                "metadata": Constant(value={}),
            }
            return ListOf(items=[MapOf(entries=record)])
        path, metadata = Read(address=("each", "path")), Read(address=("each", "metadata"))
        record |= {"name": apply("basename", path), "uri": path, "metadata": metadata}
        listed = apply("flatten", FirstOf(options=[Read(address=("artifacts", name))]))
        return Each(items=listed, term=MapOf(entries=record))

    def _executor_input(self) -> Term:
        """The value of `{{$}}`, which tells the SDK's executor all its inputs and output paths."""

        def artifacts(side: str, names: list[str]) -> Term:
            lists = {
                name: MapOf(entries={"artifacts": self._artifacts(side, name)}) for name in names
            }
            return MapOf(entries={**lists})

        values = {name: self._parameter(name) for name in self.declared.parameters}
        files = {
            name: MapOf(entries={"outputFile": Read(address=("outputs", name))})
            for name in self.outputs.parameters
        }
        inputs: dict[str, Term] = {
            "parameterValues": MapOf(entries={**values}),
            "artifacts": artifacts(
                "inputs", [n for n in self.declared.artifacts if n in self.inputs]
            ),
        }
        outputs: dict[str, Term] = {
            "parameters": MapOf(entries={**files}),
            "artifacts": artifacts("outputs", list(self.outputs.artifacts)),
            "outputFile": Read(address=("attempt", "report")),
        }
        return MapOf(entries={"inputs": MapOf(entries=inputs), "outputs": MapOf(entries=outputs)})


def _metadata(side: str, name: str, key: str | None) -> Term:
    if side == "outputs":
        return Constant(value={} if key is None else None)
    return Read(address=("artifacts", name, "metadata", *([key] if key else [])))

"""A task and its inputs as the exact arguments, environment and files of one attempt.

Both back ends lay out an attempt alike, under a root that is a local folder or /refloat:
`work` holds the pipeline's files, `inputs` the artifacts to read, and `outputs` what is written.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.values import map_artifacts, to_text
from refloat.plan.model import Task
from refloat.plan.requirements import Requirements, resolve_requirements
from refloat.plan.terms import ABSENT, Term, evaluate
from refloat.protocol.attempt_names import attempt_names, content_named
from refloat.protocol.internal import AttemptRequest
from refloat_executor.failures import Failed, facts

__all__ = ["Launch", "expand", "map_artifacts", "outputs_place", "render"]

_MARK: Final = "\ud800"
"""Stands around a variable's name. It is not valid Unicode, so no value can hold it."""


@dataclass
class Launch:
    """Its words may name variables, which only the back end can `expand`."""

    requirements: Requirements
    script: str
    """Where the task's script goes, relative to the root."""
    script_text: str = ""
    mounts: dict[str, str] = field(default_factory=dict)
    """For a path in the pod, the input's place that is to be there."""
    command: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """For each variable, the name of its secret."""
    outputs: str = "outputs"
    """Where the task sees its outputs folder, relative to the root."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The URI of the artifact for each place, relative to the root."""


class _VariableReferences(dict[str, str]):
    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> str:
        return f"{_MARK}{name}{_MARK}"


def outputs_place(request: AttemptRequest) -> str:
    """A task that reports its outputs takes their paths for URIs, so no two may be alike."""
    reports = isinstance(request.body, Task) and request.body.report
    return f"at/{attempt_names(request).folder}/outputs" if reports else "outputs"


def expand(word: str, variable: Callable[[str], str]) -> str:
    if _MARK not in word:
        return word
    return re.sub(f"{_MARK}(.*?){_MARK}", lambda found: variable(found[1]), word)


def render(request: AttemptRequest, root: str, key_of: Callable[[str], str | None]) -> Launch:
    """Raises Failed if a value that has only now arrived makes the task invalid."""
    task = request.body
    assert isinstance(task, Task)
    # A script lies beside the pipeline's files if there are any, so that it can import them.
    script = "work/.refloat-script" if task.files else "script/run"
    launch = Launch(resolve_requirements(task, request.inputs), script)

    def local_path(artifact: Json) -> Json:
        uri = artifact["uri"]
        if uri is None:
            return f"{root}/inputs/unwritten"
        if (key := key_of(uri)) is None:
            return uri  # It lives elsewhere, and the task fetches it itself.
        # Content is fetched whole, since a task may read what lies beside its artifact.
        digests = content_named(f"/{key}")
        fetched = digests[0] if digests else key
        launch.inputs.setdefault(f"inputs/{fetched}", uri)
        inner = key[key.index(fetched) :]
        return f"{root}/inputs/{inner}"

    launch.outputs = outputs_place(request)

    artifacts = {name: request.inputs[name] for name in task.artifacts if name in request.inputs}
    scope: dict[str, Json] = {
        "inputs": request.inputs | map_artifacts(artifacts, local_path),
        "artifacts": map_artifacts(
            artifacts, lambda artifact: artifact | {"path": local_path(artifact)}
        ),
        "outputs": {name: f"{root}/{launch.outputs}/{name}" for name in task.outputs},
        "env": _VariableReferences(),
        "attempt": {
            "index": request.attempt - 1,
            "name": attempt_names(request).label,
            "script": f"{root}/{script}",
            "report": f"{root}/{launch.outputs}/{task.report}",
        },
    }
    for name, path in task.mounts.items():
        place = str(scope["inputs"].get(name)).removeprefix(f"{root}/")
        if any(f"{place}/".startswith(f"{fetched}/") for fetched in launch.inputs):
            launch.mounts[path] = place
    try:
        launch.command = _arguments(task.command, scope)
        launch.script_text = _word(evaluate(task.script or "", scope))
        launch.args = _arguments(task.args, scope)
        launch.env = {name: _word(evaluate(term, scope)) for name, term in task.env.items()}
        for name, secret in task.secrets.items():
            if (value := evaluate(secret.name, scope)) not in (ABSENT, None):
                launch.secrets[name] = _word(value)
        if task.command and not (launch.command and launch.command[0]):
            raise Invalid("the command is empty")
    except Invalid as error:
        raise Failed(facts("prepare", "InvalidSpec", error.message, fix=error.fix)) from None
    launch.env = {
        # Unbuffered, so that a log is live and a killed task has said its last words.
        "PYTHONUNBUFFERED": "1",
        **launch.env,
        "REFLOAT_RUN_ID": request.run_id,
        "REFLOAT_NODE_ID": request.node_id,
        "REFLOAT_ATTEMPT": str(request.attempt),
        "REFLOAT_OUTPUTS": f"{root}/outputs",
    }
    if task.checkpoint_every:
        launch.env["REFLOAT_CHECKPOINT"] = f"{root}/checkpoint"
    return launch


def _arguments(terms: Iterable[Term], scope: dict[str, Json]) -> list[str]:
    values = (evaluate(term, scope) for term in terms)
    return [_word(word) for v in values for word in (v if isinstance(v, list) else [v])]


def _word(value: Json) -> str:
    if value is ABSENT:
        raise Invalid("an argument or a variable reads a value that was not produced")
    if "\0" in (text := to_text(value)):
        fix = "Pass binary data as a path output."
        raise Invalid("an argument or a variable holds a NUL character", fix)
    return text

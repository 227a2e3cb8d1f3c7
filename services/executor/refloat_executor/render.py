"""Turns a task and its inputs into the exact command, variables and files of one attempt.

This module does no I/O. Both back ends lay out an attempt in the same way, under a root that is a
local folder for a process and /refloat for a pod: `work` holds the pipeline's files, `inputs` the
artifacts to read, and `outputs` what the task writes.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.values import map_artifacts, to_text
from refloat.plan.model import ARGUMENT, Resource, Task
from refloat.plan.requirements import Requirements, resolve_requirements
from refloat.plan.terms import ABSENT, Term, evaluate
from refloat.protocol import trace_context
from refloat.protocol.attempt_names import attempt_names, content_digests_in
from refloat.protocol.internal import AttemptRequest
from refloat_executor.failures import Failed, facts

STEP_PROGRAM: Final = "work/library/refloat/steps/start.py"
STEP_FILE: Final = "work/step.json"
_MARK: Final = "\ud800"
"""Encloses the name of a variable in a rendered word, until `expand` replaces the reference.

It is a lone surrogate, which is not valid Unicode, so no value from a user can contain it.
"""


@dataclass
class Launch:
    """All that a back end needs in order to start a task.

    The command, the arguments and the values in `env` may refer to environment variables. Only the
    back end knows their values, so it must pass each word through `expand`.
    """

    requirements: Requirements
    script: str
    """Where the task's script goes, relative to the root."""
    script_text: str = ""
    mounts: dict[str, str] = field(default_factory=dict)
    """Maps a path at which the task expects an input to that input's path under the root."""
    command: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """For each variable, the name of its secret."""
    outputs: str = "outputs"
    """Where the task sees its outputs folder, relative to the root."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The artifacts to fetch: maps a path under the root to the URI of what belongs there."""
    arguments: dict[str, Json] = field(default_factory=dict)
    """Those of a Python step. Each artifact in them has its local path as its URI."""


class _VariableReferences(dict[str, str]):
    """The `env` that a task's terms read. It gives a marked reference for any name."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> str:
        return f"{_MARK}{name}{_MARK}"


def outputs_path(request: AttemptRequest) -> str:
    """Where the task sees its outputs folder, relative to the root.

    A task that writes a report, as a KFP component does, uses the paths of its outputs as their
    URIs. So each such attempt gets a path that no other attempt has.
    """
    reports = isinstance(request.body, Task) and request.body.report
    return f"at/{attempt_names(request).folder}/outputs" if reports else "outputs"


def expand(word: str, variable: Callable[[str], str]) -> str:
    """Replace each reference to a variable in `word` by `variable(name)`."""
    if _MARK not in word:
        return word
    return re.sub(f"{_MARK}(.*?){_MARK}", lambda found: variable(found[1]), word)


def render(request: AttemptRequest, root: str, key_of: Callable[[str], str | None]) -> Launch:
    """Evaluate a task's terms for an attempt that sees its files under `root`.

    `key_of` gives a URI's key in the store, or None for a URI outside it. Raises Failed if an
    input, which the compiler could not know, makes the task invalid.
    """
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
            return uri  # It is outside the store, so the task fetches it itself.
        # The whole piece of content is fetched, since a task may read the files beside its
        # artifact.
        digests = content_digests_in(f"/{key}")
        fetched = digests[0] if digests else key
        launch.inputs.setdefault(f"inputs/{fetched}", uri)
        inner = key[key.index(fetched) :]
        return f"{root}/inputs/{inner}"

    launch.outputs = outputs_path(request)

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
        if task.step:
            launch.command = ["python3", f"{root}/{STEP_PROGRAM}", "run", f"{root}/{STEP_FILE}"]
            given = map_artifacts(artifacts, lambda each: each | {"uri": local_path(each)}).items()
            launch.arguments = {
                n.removeprefix(ARGUMENT): v for n, v in given if n.startswith(ARGUMENT)
            }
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
        # Unbuffered, so that the log is live and a killed task's last lines are not lost.
        "PYTHONUNBUFFERED": "1",
        **({trace_context.VARIABLE: request.traceparent} if request.traceparent else {}),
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


def manifest_inputs(request: AttemptRequest) -> dict[str, Json]:
    """The inputs as a manifest reads them, for its check too. A resource sees an artifact's URI."""
    names = request.body.artifacts if isinstance(request.body, Resource) else ()
    artifacts = {name: request.inputs[name] for name in names if name in request.inputs}
    mapped: dict[str, Json] = map_artifacts(artifacts, lambda artifact: artifact["uri"])
    return request.inputs | mapped

"""A task and its inputs as the exact arguments, environment and files of one attempt.

Both back ends lay out an attempt alike, under a root that is a local folder or /refloat:
`work` holds the pipeline's files, `inputs` the artifacts to read, and `outputs` what is written.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from refloat.messages import AttemptRequest
from refloat.model import Json
from refloat.problems import Invalid
from refloat.requirements import Requirements, resolve_requirements
from refloat.terms import ABSENT, Term, evaluate
from refloat.values import is_artifact, to_text
from refloat_executor.failures import Failed, facts


@dataclass
class Launch:
    requirements: Requirements
    script: str
    """Where the task's script goes, relative to the root."""
    command: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """For each artifact's URI, its place relative to the root."""


def render(request: AttemptRequest, root: str, is_stored: Callable[[str], bool]) -> Launch:
    """Raises Failed if a value that has only now arrived makes the task invalid."""
    task = request.task
    # A script lies beside the pipeline's files if there are any, so that it can import them.
    script = "work/.refloat-script" if task.files else "script/run"
    launch = Launch(resolve_requirements(task, request.inputs), script)
    if problems := launch.requirements.problems:
        message = "; ".join(f"{problem.path}: {problem.message}" for problem in problems)
        raise Failed(facts("prepare", "InvalidSpec", message, fix=problems[0].fix))

    def localise(value: Json) -> Json:
        if is_artifact(value):
            uri = value["uri"]
            if uri is None:
                return f"{root}/inputs/unwritten"
            if not is_stored(uri):
                return uri  # It lives elsewhere, and the task fetches it itself.
            place = f"inputs/{len(launch.inputs)}/{uri.rpartition('/')[2]}"
            return f"{root}/{launch.inputs.setdefault(uri, place)}"
        if isinstance(value, dict):
            return {key: localise(item) for key, item in value.items()}
        return [localise(item) for item in value] if isinstance(value, list) else value

    artifacts = {name: request.inputs[name] for name in task.artifacts if name in request.inputs}
    scope = {
        "inputs": request.inputs | {name: localise(value) for name, value in artifacts.items()},
        "artifacts": artifacts,
        "outputs": {name: f"{root}/outputs/{name}" for name in task.outputs},
        "attempt": {
            "index": request.attempt - 1,
            "script": f"{root}/{script}",
            "report": f"{root}/outputs/{task.report}",
        },
    }
    try:
        launch.command = _arguments(task.command, scope)
        launch.args = _arguments(task.args, scope)
        launch.env = {name: _word(evaluate(term, scope)) for name, term in task.env.items()}
        if task.command and not launch.command:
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

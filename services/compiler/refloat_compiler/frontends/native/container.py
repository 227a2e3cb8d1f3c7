"""Reads a task that has a `command` or a `script` as a `Task`."""

import shlex
from typing import Final, cast, get_args

from refloat.common import limits
from refloat.common.values import ValueType
from refloat.config import task_settings
from refloat.config.defaults import Defaults
from refloat.documents.fields import Place
from refloat.plan.model import Output, OutputType, Task
from refloat.plan.terms import Read, Term
from refloat_compiler.frontends.common.manifests import read_manifest
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.scope import OPEN, NodeInputs
from refloat_compiler.frontends.native.settings import Settings

TYPES: Final = (*get_args(ValueType), "path")


def read_outputs(declared: Place | None) -> dict[str, Output]:
    outputs = {}
    for name, place in named_entries(declared).items():
        if place.is_list:
            if place.value() != ["path"]:
                place.problem(
                    "only [path] is written as a list", "For a list of values, use `list`."
                )
            outputs[name] = Output(type="path", many=True)
        else:
            outputs[name] = Output(type=cast(OutputType, place.choice(TYPES, "types") or "json"))
    return outputs


def read_container(
    place: Place,
    fields: dict[str, Place],
    settings: Settings,
    inputs: NodeInputs,
    defaults: Defaults,
) -> Task:
    task = Task(outputs=read_outputs(fields.get("outputs")))
    if "command" in fields:
        task.command = _read_command(fields["command"], inputs)
    elif "script" in fields:
        _read_script(fields["script"], task)
    task.origins[""] = place.origin
    if image := settings.latest.get("image"):
        task.image, task.origins["image"] = inputs.text_at(image), image.origin
    _read_env(settings.env, task, inputs)
    for name, amount in settings.resources.items():
        key, sides = task_settings.kubernetes_resource(name)
        for side in sides:
            getattr(task, side)[key] = inputs.text_at(amount)
            task.origins[f"{side}.{key}"] = amount.origin
    if (pod := settings.latest.get("pod")) and pod.entries():
        task.pod = read_manifest(pod, inputs.text_at)
    if checkpoint := settings.latest.get("checkpoint"):
        task.checkpoint_every = task_settings.read_checkpoint(checkpoint, inputs.scope.read_static)
    # Growth is checked only if the task asks for it itself, and not through `defaults`.
    for name in ("memory", "disk"):
        own = "retry" in fields and fields["retry"].is_mapping and name in fields["retry"].entries()
        if own and name not in settings.resources and not (task.pod or defaults.pod):
            settings.retry[name].problem("there is no size to grow from", f"Set resources.{name}.")
    task.artifacts = inputs.artifacts
    return task


def _read_command(place: Place, inputs: NodeInputs) -> list[Term]:
    if not place.is_list:
        text = place.text() or ""
        try:
            example = f"[{', '.join(shlex.split(text))}]" if len(text) < 80 else "[program, arg]"
        except ValueError:
            example = "[program, arg]"
        place.problem("a command is a list", f"Write {example}, or use `script` to have a shell.")
        return []
    if not place.items():
        place.problem("the command is empty", "Name a program.")
    return [inputs.text_at(item) for item in place.items()]


def _read_script(place: Place, task: Task) -> None:
    script = task.script = place.text() or ""
    if OPEN in script:
        place.problem(
            "${{ }} is not allowed in a script, where a value could become code",
            'Pass it through env, as NAME: "${{ … }}", and use "$NAME" in the script.',
        )
    if len(script.encode()) > limits.SCRIPT_BYTES:
        message = f"the script is larger than {limits.SCRIPT_BYTES // limits.KIB} KiB"
        place.problem(message, "Save it beside the pipeline and list it under `files`.")
    # Split the #! line as the kernel does: into the interpreter and at most one argument.
    shebang = script.partition("\n")[0][2:].split(None, 1) if script.startswith("#!") else []
    task.command = [*([word.strip() for word in shebang] or ["sh", "-e"])]
    task.command.append(Read(address=("attempt", "script")))


def _read_env(env: dict[str, Place], task: Task, inputs: NodeInputs) -> None:
    for name, place in env.items():
        task_settings.check_variable(name, place)
        if not place.is_mapping:
            task.env[name] = inputs.text_at(place)
        elif secret := task_settings.read_secret(place, inputs.scope.read_static):
            task.secrets[name] = secret

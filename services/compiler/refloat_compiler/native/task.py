"""One task of the native format, as a node."""

import shlex
from dataclasses import dataclass, field
from typing import Final, cast, get_args

from refloat import limits
from refloat.durations import parse_duration
from refloat.plan import Node, Output, OutputType, Runnable, Secret, Task
from refloat.problems import quote, suggest
from refloat.reader import Place
from refloat.terms import Read, Term
from refloat.values import ValueType, from_text
from refloat_compiler.graphs import producers
from refloat_compiler.manifests import read_manifest
from refloat_compiler.native import resource, retry
from refloat_compiler.native.names import check_variable, named_entries, secret_key, secret_name
from refloat_compiler.native.templates import OPEN, Inputs, Scope

SETTINGS: Final = (
    "image",
    "env",
    "resources",
    "retry",
    "timeout",
    "pod",
    "checkpoint",
    "interruptible",
)
"""The fields that `defaults` may set too."""
FIELDS: Final = (
    "command",
    "script",
    "outputs",
    "after",
    "description",
    *resource.FIELDS,
    *SETTINGS,
)
NOT_YET: Final = "This version of Refloat does not have it."
REFUSED: Final = {
    "args": "Put the arguments in `command`.",
    "retries": "Write retry: {limit: 3}.",
    **dict.fromkeys(("depends", "depends_on", "dependencies", "needs"), "Did you mean 'after'?"),
    **dict.fromkeys(("cpu", "memory", "gpu"), "Put it under `resources`."),
    **dict.fromkeys(("when", "for_each", "parallelism", "tasks", "pipeline", "params"), NOT_YET),
    **dict.fromkeys(("allow_failure", "cache", "search"), NOT_YET),
}
_RESOURCES: Final = {
    "cpu": ("cpu", ("requests",)),
    "memory": ("memory", ("requests", "limits")),
    "disk": ("ephemeral-storage", ("requests", "limits")),
    "gpu": ("nvidia.com/gpu", ("limits",)),
}
_NOT_RESOURCES: Final = dict.fromkeys(
    ("requests", "limits"), "Write resources: {cpu: 1, memory: 4Gi}; memory sets both."
)
_CHECKPOINT_EVERY: Final = 300
_OUTPUT_TYPES: Final = (*get_args(ValueType), "path")


@dataclass
class Settings:
    """The fields that a task shares with `defaults`. Mappings are merged by key."""

    whole: dict[str, Place] = field(default_factory=dict)
    """Those that replace each other."""
    env: dict[str, Place] = field(default_factory=dict)
    resources: dict[str, Place] = field(default_factory=dict)
    retry: dict[str, Place] = field(default_factory=dict)

    def under(self, fields: dict[str, Place]) -> "Settings":
        env = fields["env"].entries() if "env" in fields else {}
        resources, policy = {}, {}
        if place := fields.get("resources"):
            extended = [name for name in place.entries() if "/" in name]
            resources = place.fields([*_RESOURCES, *extended], _NOT_RESOURCES)
        if place := fields.get("retry"):  # `retry: 3` is short for its limit.
            policy = place.fields(retry.FIELDS) if place.is_mapping else {"limit": place}
        return Settings(
            self.whole | {name: fields[name] for name in SETTINGS if name in fields},
            self.env | env,
            self.resources | resources,
            self.retry | policy,
        )


def read_outputs(fields: dict[str, Place]) -> dict[str, Output]:
    if "resource" in fields:
        return {name: Output(type="json") for name in named_entries(fields.get("outputs"))}
    return {
        name: Output(type=cast(OutputType, place.choice(_OUTPUT_TYPES, "types") or "json"))
        for name, place in named_entries(fields.get("outputs")).items()
    }


def read_task(
    place: Place, fields: dict[str, Place], task: Task, defaults: Settings, scope: Scope
) -> Node:
    """Fill in `task`, whose outputs are read already, and make its node."""
    inputs, settings = Inputs(scope), defaults.under(fields)
    kinds = [key for key in ("command", "script", "resource") if key in fields]
    for key in kinds[1:]:
        fields[key].problem(f"a task has a {kinds[0]} or a {key}, not both", "Remove one.")
    body: Runnable = task
    if "resource" in fields:
        body = resource.read_resource(fields, inputs)
    else:
        _read_container(place, fields, task, settings, inputs)
    timeout, interruptible = map(settings.whole.get, ("timeout", "interruptible"))
    return Node(
        after=list(dict.fromkeys(_read_after(fields, scope) + producers(inputs.terms.values()))),
        inputs=inputs.terms,
        retry=retry.read_retry(settings.retry, scope),
        timeout=timeout and retry.read_timeout(timeout, scope),
        interruptible=bool(interruptible and scope.known(interruptible, read_bool)),
        body=body,
    )


def read_bool(text: str) -> bool:
    return bool(from_text(text, "bool"))


def _read_container(
    place: Place, fields: dict[str, Place], task: Task, settings: Settings, inputs: Inputs
) -> None:
    for key in fields.keys() & set(resource.FIELDS):
        fields[key].problem(f"only a resource has `{key}`", "A command succeeds by exiting with 0.")
    if "command" in fields:
        task.command = _read_command(fields["command"], inputs)
    elif "script" in fields:
        _read_script(fields["script"], task)
    elif place.is_null or (place.is_mapping and place.entries().keys() <= set(FIELDS)):
        fix = "Give it a `command`, a `script` or a `resource`."
        place.problem("the task has nothing to run", fix)
    task.origins[""] = place.origin
    if image := settings.whole.get("image"):
        task.image, task.origins["image"] = inputs.template(image), image.origin
    _read_env(settings.env, task, inputs)
    for name, amount in settings.resources.items():
        key, sides = _RESOURCES.get(name, (name, ("limits",)))
        for side in sides:
            getattr(task, side)[key] = inputs.template(amount)
            task.origins[f"{side}.{key}"] = amount.origin
    if (pod := settings.whole.get("pod")) and pod.entries():
        task.pod = read_manifest(pod, inputs.template)
    if checkpoint := settings.whole.get("checkpoint"):
        task.checkpoint_every = _read_checkpoint(checkpoint, inputs.scope)
    for name in ("memory", "disk"):
        own = "retry" in fields and fields["retry"].is_mapping and name in fields["retry"].entries()
        if own and name not in settings.resources and not task.pod:
            settings.retry[name].problem("there is no size to grow from", f"Set resources.{name}.")
    task.artifacts = inputs.artifacts


def _read_checkpoint(place: Place, scope: Scope) -> float | None:
    if not place.is_mapping:
        return _CHECKPOINT_EVERY if scope.known(place, read_bool) else None
    if (every := place.fields(("every",)).get("every")) is None:
        return _CHECKPOINT_EVERY
    if (seconds := scope.known(every, parse_duration)) == 0:
        every.problem("the interval is zero", "Give a duration, such as 5m.")
    return seconds


def _read_command(place: Place, inputs: Inputs) -> list[Term]:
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
    return [inputs.template(item) for item in place.items()]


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
    # As the kernel reads it: the interpreter, and at most one argument.
    shebang = script.partition("\n")[0][2:].split(None, 1) if script.startswith("#!") else []
    task.command = [*([word.strip() for word in shebang] or ["sh", "-e"])]
    task.command.append(Read(address=("attempt", "script")))


def _read_env(env: dict[str, Place], task: Task, inputs: Inputs) -> None:
    for name, place in env.items():
        check_variable(name, place)
        if not place.is_mapping:
            task.env[name] = inputs.template(place)
            continue
        fields = place.fields(("secret", "key"))
        if len(fields) < 2:
            place.problem("a secret needs its name and a key", "Write {secret: name, key: key}.")
            continue
        task.secrets[name] = Secret(
            name=inputs.scope.known(fields["secret"], secret_name) or "",
            key=inputs.scope.known(fields["key"], secret_key) or "",
        )


def _read_after(fields: dict[str, Place], scope: Scope) -> list[str]:
    tasks, after = scope.names["tasks"] or {}, []
    for place in fields["after"].one_or_more() if "after" in fields else []:
        if (name := place.text()) and name in tasks:
            after.append(name)
        elif name is not None:
            place.problem(f"there is no task {quote(name)}", suggest(name, tasks, "tasks"))
    return after

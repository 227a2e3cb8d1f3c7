"""Reads a component's container as a `Task`.

The command keeps the protocol of KFP's Python executor: it gets its inputs as JSON in `{{$}}`, and
describes its outputs in a JSON file, which is the task's report.
"""

import ast
import re
from decimal import Decimal
from typing import Final

from refloat.common.quantities import parse_quantity
from refloat.documents.fields import Place
from refloat.plan.model import Output, Task
from refloat.plan.terms import Read, Term
from refloat_compiler.capabilities import Capabilities
from refloat_compiler.frontends.common.fields import items, text
from refloat_compiler.frontends.common.manifests import expand_variables
from refloat_compiler.frontends.kfp import preamble, python_source
from refloat_compiler.frontends.kfp.definitions import RECOMPILE, Definitions
from refloat_compiler.frontends.kfp.imported_uris import restore_uris
from refloat_compiler.frontends.kfp.moved_outputs import collect_moved_outputs
from refloat_compiler.frontends.kfp.placeholders import REPORT, Placeholders
from refloat_compiler.frontends.kfp.pod import PodSettings

_RESOURCES: Final = (
    # Each row has the side, the resource, the IR's current field, its legacy field, and the legacy
    # field's unit (cores, or decimal gigabytes).
    ("limits", "cpu", "resourceCpuLimit", "cpuLimit", 1),
    ("requests", "cpu", "resourceCpuRequest", "cpuRequest", 1),
    ("limits", "memory", "resourceMemoryLimit", "memoryLimit", 10**9),
    ("requests", "memory", "resourceMemoryRequest", "memoryRequest", 10**9),
)
_MEDIA: Final = {"system.HTML": "html", "system.Markdown": "md"}
_BUCKET_MOUNT_PATH: Final = re.compile(r"""(?<![\w/.])/(gcs|s3|minio)/""")
"""A folder under which KFP mounts buckets. Code that names one may work out a path from a URI, so
it is given the local copy's path as the URI."""


def read_container(
    place: Place, placeholders: Placeholders, settings: PodSettings, capabilities: Capabilities
) -> Task:
    fields = place.fields(("image", "command", "args", "env", "resources"))
    command, args = items(place, "command"), items(place, "args")
    words = [text(item) for item in (*command, *args)]
    function = python_source.find_function(words)
    nullable = python_source.nullable_outputs(function) if function else set()
    placeholders.has_local_uris = _BUCKET_MOUNT_PATH.search("\n".join(words)) is not None
    task = Task(outputs=_outputs(placeholders.outputs, nullable), report=REPORT, isolated=True)
    for name, declared in placeholders.outputs.artifacts.items():
        title = declared.type.get("schemaTitle") if isinstance(declared.type, dict) else None
        task.media |= {name: _MEDIA[title]} if isinstance(title, str) and title in _MEDIA else {}
    if image := fields.get("image"):
        task.image, task.origins["image"] = image.read(placeholders.text), image.origin
    else:
        place.problem("the container has no image", RECOMPILE)
    env: dict[str, Term] = {}
    for variable in items(place, "env"):
        value = variable.fields(("name", "value")).get("value")
        env[text(variable, "name")] = (value and value.read(placeholders.text)) or ""
    if "resources" in fields:
        _read_resources(fields["resources"], task, placeholders, settings)
    settings.apply(task, env)
    _read_command(task, command, args, placeholders, settings, capabilities)
    task.env["KFP_RETRY_INDEX"] = Read(address=("attempt", "index"))
    _read_imports(task, placeholders, function, words, len(command))
    if command and "--function_to_execute" in words and placeholders.outputs.artifacts:
        collect_moved_outputs(task)
    if not command and not capabilities.runs_images:
        message = "the component relies on its image's entry point"
        place.problem(message, "Give it a command, or use --backend kubernetes.")
    if any(name.startswith("ARGO_DEBUG_PAUSE") for name in env):
        settings.context.note(fields["env"], "set_debug_pause pauses nothing: it needs Argo")
    return task


def _read_command(
    task: Task,
    command: list[Place],
    args: list[Place],
    placeholders: Placeholders,
    settings: PodSettings,
    capabilities: Capabilities,
) -> None:
    def read(word: str) -> Term:
        if not capabilities.runs_images:
            word = preamble.with_current_executor(word)
        return expand_variables(placeholders.argument(word), settings.variables, escapes=False)

    if setup := preamble.read_preamble([text(word) for word in command]):
        command = command[len(setup.wrapper) :]
    if not capabilities.runs_images:
        setup = preamble.setup_without_image(setup, [text(word) for word in (*command, *args)])
    task.setup = setup
    task.command = [word.read(read) or "" for word in command]
    task.args = [word.read(read) or "" for word in args]


def _read_imports(
    task: Task,
    placeholders: Placeholders,
    function: ast.FunctionDef | None,
    words: list[str],
    length: int,
) -> None:
    """Choose the input artifacts to fetch from other buckets. Those never opened are not fetched.

    The first `length` of the `words` are the command, and the rest are its arguments.
    """
    given = [name for name in placeholders.declared.artifacts if name in placeholders.inputs]
    if placeholders.has_local_uris:
        task.imports = given
        return
    unopened = python_source.never_opened(function, given) if function else set()
    task.imports = [name for name in given if name in placeholders.opened - unopened]
    if function and task.imports and f"def {function.name}(" in words[length - 1]:
        restore_uris(task, task.imports, placeholders.inputs)


def _outputs(declared: Definitions, nullable: set[str]) -> dict[str, Output]:
    """The task's outputs, with the addresses at which the SDK's report describes each one."""
    outputs = {
        name: Output(
            type=param.type,
            optional=name in nullable or not param.required,
            verbatim=True,
            value_at=("parameterValues", name),
        )
        for name, param in declared.parameters.items()
    }
    for name in declared.artifacts:
        record = ("artifacts", name, "artifacts", "0")
        outputs[name] = Output(
            type="path",
            optional=True,
            metadata_at=(*record, "metadata"),
            location_at=[(*record, key) for key in ("custom_path", "customPath", "uri")],
        )
    return outputs


def _read_resources(
    place: Place, task: Task, placeholders: Placeholders, settings: PodSettings
) -> None:
    fields = place.fields([*(name for row in _RESOURCES for name in row[2:4]), "accelerator"])

    def put(side: str, resource: str, amount: Term | None, origin: Place) -> None:
        if amount is not None:
            getattr(task, side)[resource] = amount
            task.origins[f"{side}.{resource}"] = origin.origin

    for side, resource, current, old, unit in _RESOURCES:
        if current in fields:
            put(side, resource, fields[current].read(placeholders.text), fields[current])
        elif old in fields:
            amount = parse_quantity(spelled := text(fields[old]))
            scaled = amount and f"{(amount * Decimal(unit)).normalize():f}"
            put(side, resource, scaled or spelled, fields[old])
    if "accelerator" in fields:
        own = fields["accelerator"].fields(("resourceType", "resourceCount", "type", "count"))
        kind, count = (own.get(f"resource{n.title()}") or own.get(n) for n in ("type", "count"))
        if kind and count and "{{$" in text(kind):
            settings.accelerator = (
                kind.read(placeholders.text) or "",
                count.read(placeholders.text) or "",
            )
        elif kind and count:
            put("limits", text(kind), count.read(placeholders.text), count)

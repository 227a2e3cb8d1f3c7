"""A component's container, as a task."""

import re
from decimal import Decimal
from typing import Final

from refloat.plan import Backend, Output, Task
from refloat.quantities import parse_quantity
from refloat.reader import Place
from refloat.terms import Read, Term
from refloat_compiler.kfp import preamble
from refloat_compiler.kfp.definitions import RECOMPILE, Definitions
from refloat_compiler.kfp.kubernetes import PodSettings
from refloat_compiler.kfp.placeholders import REPORT, Placeholders
from refloat_compiler.places import items, text
from refloat_compiler.processes import expand_variables

_RESOURCES: Final = (
    # The side and the resource; the current field; and the old one, with its unit.
    ("limits", "cpu", "resourceCpuLimit", "cpuLimit", 1),
    ("requests", "cpu", "resourceCpuRequest", "cpuRequest", 1),
    ("limits", "memory", "resourceMemoryLimit", "memoryLimit", 10**9),
    ("requests", "memory", "resourceMemoryRequest", "memoryRequest", 10**9),
)
_MOVES_OUTPUT: Final = re.compile(r"custom_path|set_path\(|\b(uri|path) *=(?!=| *(dsl\.)?get_uri)")
_NULLABLE: Final = re.compile(r"\) -> [^:]*(Optional\[|Union\[|\| *None|None *\|)")
# What a component wrote outside its outputs folder would end with its container.
_GATHER: Final = """
import json, os, shutil, sys
with open(sys.argv[1]) as stream:
    report = json.load(stream)
for name, listed in report.get("artifacts", {}).items():
    record = listed["artifacts"][0]
    source = record.get("custom_path") or record["uri"]
    if os.path.exists(source) and not source.startswith("/refloat/"):
        target = os.path.join(os.path.dirname(sys.argv[1]), name + ".moved")
        (shutil.copytree if os.path.isdir(source) else shutil.copy)(source, target)
        record["custom_path"] = target
with open(sys.argv[1], "w") as stream:
    json.dump(report, stream)
"""


def read_container(
    place: Place, placeholders: Placeholders, settings: PodSettings, backend: Backend | None
) -> Task:
    fields = place.fields(("image", "command", "args", "env", "resources"))
    command, args = items(place, "command"), items(place, "args")
    source = "\n".join(text(item) for item in (*command, *args))
    task = Task(outputs=_outputs(placeholders.outputs, source), report=REPORT, isolated=True)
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
    _read_command(task, command, args, placeholders, settings, backend)
    task.env["KFP_RETRY_INDEX"] = Read(address=("attempt", "index"))
    task.imports = [name for name in placeholders.declared.artifacts if _opens(source, name)]
    if backend == "kubernetes" and _is_lightweight(source) and _MOVES_OUTPUT.search(source):
        script = '"$@"; exec python3 -c "$0" "$KFP_OUTPUT_FILE"'
        task.command = ["sh", "-ec", script, _GATHER, *task.command]
        task.env["KFP_OUTPUT_FILE"] = Read(address=("attempt", "report"))
    if backend == "process" and not command:
        message = "the component relies on its image's entry point"
        place.problem(message, "Give it a command, or use --backend kubernetes.")
    if any(name.startswith("ARGO_DEBUG_PAUSE") for name in env):
        settings.submission.note(fields["env"], "set_debug_pause pauses nothing: it needs Argo")
    return task


def _read_command(
    task: Task,
    command: list[Place],
    args: list[Place],
    placeholders: Placeholders,
    settings: PodSettings,
    backend: Backend | None,
) -> None:
    def read(word: str) -> Term:
        word = preamble.with_current_executor(word) if backend == "process" else word
        return expand_variables(placeholders.argument(word), settings.variables, escapes=False)

    if setup := preamble.read_preamble([text(word) for word in command]):
        command = command[len(setup.wrapper) :]
    if backend == "process":
        setup = preamble.for_a_process(setup, [text(word) for word in (*command, *args)])
    task.setup = setup
    task.command = [word.read(read) or "" for word in command]
    task.args = [word.read(read) or "" for word in args]


def _is_lightweight(source: str) -> bool:
    """Whether the command holds the source of a Python function."""
    return "--component_module_path" in source


def _opens(source: str, artifact: str) -> bool:
    """Whether a component may read an input's path. If it only uses the URI, nothing is fetched."""
    if _is_lightweight(source):
        return re.search(r"InputPath|(?<!\bos)(?<!\bsys)\.path\b", source) is not None
    named = rf"""\.inputs\.artifacts\[\\?['"]{re.escape(artifact)}\\?['"]\]"""
    return "{{$}}" in source or re.search(rf"{named}(\.path|}})", source) is not None


def _outputs(declared: Definitions, source: str) -> dict[str, Output]:
    # The IR does not say which outputs may be None, but a Python component's source does.
    is_hidden = "--function_to_execute" in source and not _is_lightweight(source)
    nullable = is_hidden or _NULLABLE.search(source) is not None
    outputs = {
        name: Output(
            type=param.type,
            optional=nullable or not param.required,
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

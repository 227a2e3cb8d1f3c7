"""A component's container, as a task."""

import re
from decimal import Decimal
from typing import Final

from refloat.plan import Output, Setup, Task
from refloat.quantities import parse_quantity
from refloat.reader import Place
from refloat.terms import Read, Term
from refloat_compiler.kfp.definitions import Definitions, text
from refloat_compiler.kfp.placeholders import REPORT, Placeholders

_RESOURCES: Final = (
    # The side and the resource; the current field; and the old one, with its unit.
    ("limits", "cpu", "resourceCpuLimit", "cpuLimit", 1),
    ("requests", "cpu", "resourceCpuRequest", "cpuRequest", 1),
    ("limits", "memory", "resourceMemoryLimit", "memoryLimit", 10**9),
    ("requests", "memory", "resourceMemoryRequest", "memoryRequest", 10**9),
)
_HAND_OVER: Final = re.compile(r'\s*&&\s*"\$0" "\$@"\s*$')
_PIP_INSTALL: Final = re.compile(r"python3 -m pip install (?:'[^']*'|\"[^\"]*\"|[^&\n'\"])*")


def read_container(place: Place, placeholders: Placeholders) -> Task:
    fields = place.fields(("image", "command", "args", "env", "resources"))
    task = Task(outputs=_outputs(placeholders.outputs), report=REPORT)
    if image := fields.get("image"):
        task.image, task.origins["image"] = image.read(placeholders.text), image.origin
    else:
        place.problem("the container has no image", "Compile the pipeline again with kfp.")
    command = fields["command"].items() if "command" in fields else []
    if setup := _read_preamble(command):
        task.setup, command = setup, command[len(setup.wrapper) :]
    args = fields["args"].items() if "args" in fields else []
    task.command = [item.read(placeholders.argument) or "" for item in command]
    task.args = [item.read(placeholders.argument) or "" for item in args]
    task.env["KFP_RETRY_INDEX"] = Read(address=("attempt", "index"))
    for variable in fields["env"].items() if "env" in fields else []:
        value = variable.fields(("name", "value")).get("value")
        task.env[text(variable, "name")] = (value and value.read(placeholders.text)) or ""
    if "resources" in fields:
        _read_resources(fields["resources"], task, placeholders)
    return task


def _outputs(declared: Definitions) -> dict[str, Output]:
    outputs = {
        name: Output(
            type=param.type,
            optional=not param.required,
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
            location_at=[(*record, "custom_path"), (*record, "uri")],
        )
    return outputs


def _read_preamble(command: list[Place]) -> Setup | None:
    """The `sh -c` that the SDK puts before a Python component to install its packages."""
    words = [item.text() or "" for item in command[:3]]
    if len(command) <= 3 or words[:2] != ["sh", "-c"] or not _HAND_OVER.search(words[2]):
        return None
    # Only the installs are kept: the rest would bootstrap pip, or make a throw-away environment.
    installs = _PIP_INSTALL.findall(words[2])
    return Setup(wrapper=words, script=" && ".join(map(str.strip, installs))) if installs else None


def _read_resources(place: Place, task: Task, placeholders: Placeholders) -> None:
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
        if kind and "{{$" in text(kind):
            kind.problem("the accelerator's type cannot be a parameter", "Write it as a constant.")
        elif kind and count:
            put("limits", text(kind), count.read(placeholders.text), count)

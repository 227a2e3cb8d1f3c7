"""A component's container, as a task."""

import re
from decimal import Decimal
from typing import Final

from refloat.plan import Backend, Output, Sdk, Setup, Task
from refloat.quantities import parse_quantity
from refloat.reader import Place
from refloat.terms import Read, Term
from refloat_compiler.kfp.definitions import RECOMPILE, Definitions, items, text
from refloat_compiler.kfp.kubernetes import PodSettings
from refloat_compiler.kfp.placeholders import REPORT, Placeholders
from refloat_compiler.processes import expand_variables

_RESOURCES: Final = (
    # The side and the resource; the current field; and the old one, with its unit.
    ("limits", "cpu", "resourceCpuLimit", "cpuLimit", 1),
    ("requests", "cpu", "resourceCpuRequest", "cpuRequest", 1),
    ("limits", "memory", "resourceMemoryLimit", "memoryLimit", 10**9),
    ("requests", "memory", "resourceMemoryRequest", "memoryRequest", 10**9),
)
_HAND_OVER: Final = re.compile(r'\s*&&\s*"\$0" "\$@"\s*$')
_MOVES_OUTPUT: Final = re.compile(r"custom_path|set_path\(|\.path *=[^=]")
# What a component wrote outside its outputs folder would end with its container.
_GATHER: Final = """
import json, os, shutil, sys
with open(sys.argv[1]) as stream:
    report = json.load(stream)
for name, listed in report.get("artifacts", {}).items():
    record = listed["artifacts"][0]
    source, target = record.get("custom_path"), os.path.join(os.path.dirname(sys.argv[1]), name)
    if source and os.path.exists(source) and os.path.realpath(source) != os.path.realpath(target):
        (shutil.copytree if os.path.isdir(source) else shutil.copy)(source, target)
        record["custom_path"] = target
with open(sys.argv[1], "w") as stream:
    json.dump(report, stream)
"""
_PIP_INSTALL: Final = re.compile(r"python3 -m pip install (?:'[^']*'|\"[^\"]*\"|[^&\n'\"])*")


def read_container(
    place: Place, placeholders: Placeholders, settings: PodSettings, backend: Backend | None
) -> Task:
    fields = place.fields(("image", "command", "args", "env", "resources"))
    command, args = items(place, "command"), items(place, "args")
    source = "\n".join(text(item) for item in (*command, *args))
    task = Task(outputs=_outputs(placeholders.outputs, source), report=REPORT)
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
    if setup := _read_preamble(command):
        task.setup, command = setup, command[len(setup.wrapper) :]
    task.command, task.args = (
        [
            expand_variables(
                item.read(placeholders.argument) or "", settings.variables, escapes=False
            )
            for item in words
        ]
        for words in (command, args)
    )
    task.env["KFP_RETRY_INDEX"] = Read(address=("attempt", "index"))
    task.imports = [name for name in placeholders.declared.artifacts if _opens(source)]
    if backend == "kubernetes" and "executor_main" in source and _MOVES_OUTPUT.search(source):
        report = Read(address=("attempt", "report"))
        task.command = [
            "sh",
            "-ec",
            '"$@"; exec python3 -c "$0" "$KFP_OUTPUT_FILE"',
            _GATHER,
            *task.command,
        ]
        task.env["KFP_OUTPUT_FILE"] = report
    if backend == "process" and not command:
        message = "the component relies on its image's entry point"
        place.problem(message, "Give it a command, or use --backend kubernetes.")
    return task


def _opens(source: str) -> bool:
    """Whether a component may read an input's path. If it only uses the URI, nothing is fetched."""
    rest = re.sub(r"\b(os|sys)\.path\b", "", source)
    return "InputPath" in source or re.search(r"\.path\b", rest) is not None or "def " not in source


def _outputs(declared: Definitions, source: str) -> dict[str, Output]:
    # The IR does not say which outputs may be None, but a Python component's source does.
    nullable = re.search(r"\) -> [^:]*(Optional\[|\| *None|None *\|)", source) is not None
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
    setup = Setup(wrapper=words, script="")
    for install in map(str.strip, installs):
        if (pinned := re.search(r"'kfp==([0-9.]+)'", install)) and "--no-deps" in install:
            setup.sdk = Sdk(name="kfp", version=pinned[1], script=install)
        else:
            setup.script = " && ".join(filter(None, (setup.script, install)))
    return setup if installs else None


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

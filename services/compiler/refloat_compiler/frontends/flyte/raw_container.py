"""Turns a `ContainerTask` into a command.

In Flyte a helper container writes each input as a file, and reads each output from one. Here a few
lines of shell around the command do that, as the image may have no Python.
"""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Final

from refloat.common.problems import quote, suggest
from refloat.documents.fields import Place
from refloat.plan.model import ARGUMENT, Output, OutputType, Task
from refloat.plan.terms import Convert, Join, Read, Term
from refloat_compiler.frontends.flyte.source import RawContainer, Type

_PLACEHOLDER: Final = re.compile(r"(?i)\{\{\s*\.(?:inputs\.(\w+)|([\w.]+))\s*\}\}")
_TYPES: Final[dict[str, OutputType]] = {
    "int": "int", "float": "float", "bool": "bool", "str": "str", "datetime": "str", "enum": "str",
    "file": "path", "folder": "path",
}  # fmt: skip
_FIX: Final = "A ContainerTask can have numbers, text, times, files and folders."


def read_raw_container(
    task: Task, raw: RawContainer, outputs: Mapping[str, Type], place: Place
) -> None:
    for name, each in (*raw.inputs.items(), *outputs.items()):
        if each.kind not in _TYPES:
            place.problem(f"{quote(name)} is a {each.kind}", _FIX)
    if not raw.command:
        place.problem("the ContainerTask has no command", "Write out that of its image.")
    if outputs and not raw.output_folder:
        place.problem(
            "the ContainerTask has outputs, and no place for them", "Give `output_data_dir`."
        )
    folders = [each for each in (raw.input_folder, raw.output_folder) if each]
    lines, values = [f"mkdir -p {shlex.join(folders)} || exit"] if folders else [], {}
    for name, each in raw.inputs.items():
        path, value = f"{raw.input_folder}/{name}", Read(address=("inputs", ARGUMENT + name))
        values[name] = (
            path if raw.input_folder and _TYPES.get(each.kind) == "path" else Join(parts=[value])
        )
        if raw.input_folder and _TYPES.get(each.kind) == "path":
            task.mounts[ARGUMENT + name] = path
            lines.append(f"[ -e {shlex.quote(path)} ] || {{ {_failing(name)}; }}")
        elif raw.input_folder:
            task.args.append(Convert(term=value, to="str"))
            lines.append(f'printf %s "$1" >{shlex.quote(path)} || exit; shift')
    lines.append('"$@" || exit')
    if raw.output_folder:
        error = shlex.quote(f"{raw.output_folder}/_ERROR")
        lines.append(f'if [ -e {error} ]; then cat {error} >"$REFLOAT_FAILURE"; exit 1; fi')
    for name, each in outputs.items():
        task.outputs[name] = Output(type=_TYPES.get(each.kind, "json"))
        path = shlex.quote(f"{raw.output_folder}/{name}")
        lines.append(f'if [ -e {path} ]; then cp -RL {path} "$REFLOAT_OUTPUTS/" || exit; fi')
    task.script, task.command = "\n".join(lines), ["sh", Read(address=("attempt", "script"))]
    task.args += (_word(each, values, place) for each in raw.command)
    task.isolated, task.own_paths, task.imports = True, list(folders), task.artifacts


def _failing(name: str) -> str:
    """Without this, a command such as `cat file | wc -l` would succeed without its input."""
    message = f"the input {name} is a remote file, which a ContainerTask does not get"
    declared = json.dumps({"fatal": True, "message": f"{message}. Have a task download it first"})
    return f'echo {shlex.quote(declared)} >"$REFLOAT_FAILURE"; exit 1'


def _word(text: str, values: Mapping[str, Term], place: Place) -> Term:
    parts, position = list[Term](), 0
    for found in _PLACEHOLDER.finditer(text):
        if found[1] not in values:
            fix = suggest(found[1] or found[2], values, "inputs")
            place.problem(f"{found[0]} is not an input of the task", fix)
        parts += [text[position : found.start()], values.get(found[1], "")]
        position = found.end()
    return Join(parts=[*parts, text[position:]]) if parts else text

"""Recognises the commands that a fork can stand in for. Any other is started as it is written."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field

from refloat.steps.workers.preloads import find_preloads, own_file, read

OF_ONE_ATTEMPT = re.compile(r"REFLOAT_(RUN_ID|NODE_ID|ATTEMPT)|TRACEPARENT")
"""The variables that a fork server lacks. Any other may matter to an import, so it has those."""
KFP_EXECUTOR = "kfp.dsl.executor_main"
_KFP_SCRIPT = (
    'program_path=$(mktemp -d) printf "%s" "$0" > "$program_path/ephemeral_component.py" '
    f"_KFP_RUNTIME=true python3 -m {KFP_EXECUTOR} --component_module_path "
    '"$program_path/ephemeral_component.py" "$@"'
)
_OF_A_COMPONENT = ["argparse", "kfp.dsl.executor", "kfp.dsl:kfp_config", "kfp.dsl:utils"]
_STEP_START = "refloat/steps/start.py"
_OF_A_STEP = ["refloat.steps.runner", "refloat.steps.pickles", "refloat.steps.metrics"]


@dataclass
class Program:
    kind: str
    """`step`, `file`, `code` or `kfp`."""
    python: str
    first: int
    """The position in the command of its file, or else of its source."""
    roots: list[str]
    """The folders from which it imports the user's own modules."""
    preloads: list[str]
    cwd_at_import: str
    variables: dict[str, str] = field(default_factory=dict)
    then: list[str] = field(default_factory=list)
    """A command to run once it has succeeded."""


def recognise(argv: list[str], env: dict[str, str], cwd: str) -> Program | None:
    if not all(map(os.path.isabs, env.get("PYTHONPATH", "/").split(os.pathsep))):
        return None  # That is relative to a folder that is new in each attempt.
    # The compiler puts a component that has artifacts under a program which collects those.
    wrapper = argv[:5] if argv[:3] == ["python3", "-IS", "-c"] else []
    inner = argv[len(wrapper) :]
    if inner[:2] == ["sh", "-ec"] and inner[3:] and inner[2].split() == _KFP_SCRIPT.split():
        name = dict(zip(inner, inner[1:])).get("--function_to_execute", "")  # noqa: B905, RUF007
        preloads = [*_OF_A_COMPONENT, *find_preloads(os.fsencode(inner[3]), name, [cwd])]
        preloads.append("pydantic:BaseModel")  # KFP's executor imports that later, if it can.
        program = Program("kfp", "python3", len(wrapper) + 3, [cwd], preloads, cwd)
        program.variables, program.then = (
            {"_KFP_RUNTIME": "true"},
            wrapper and [*wrapper, "sh", "-c", ":"],
        )
        return program
    python, *rest = argv[1:] if argv[0] == "/usr/bin/env" and argv[1:] else argv
    rest = rest[1:] if rest[:1] == ["-u"] and env.get("PYTHONUNBUFFERED") else rest
    if not (rest and re.fullmatch(r"python[0-9.]*", os.path.basename(python))):
        return None
    if rest[0] == "-c" and rest[1:]:
        return Program(
            "code",
            python,
            len(argv) - len(rest) + 1,
            [cwd],
            find_preloads(os.fsencode(rest[1]), "", [cwd]),
            cwd,
        )
    path = os.path.join(cwd, rest[0])
    try:
        if path.endswith(_STEP_START):
            return _step(python, rest)
        if path.endswith((".py", "/script/run", "/.refloat-script")):
            roots = [os.path.dirname(os.path.realpath(path))]
            return Program(
                "file",
                python,
                len(argv) - len(rest),
                roots,
                find_preloads(read(path), "", roots),
                cwd,
            )
    except OSError:  # Python itself will say what is wrong.
        pass
    return None


def _step(python: str, arguments: list[str]) -> Program:
    step = json.loads(read(arguments[-1]))
    codebase = os.path.join(os.path.dirname(arguments[-1]), "codebase")
    roots = [os.path.join(codebase, root) for root in step["roots"]]
    module, _, name = step["call"].partition(":")
    preloads = [*_OF_A_STEP, *(["refloat.steps.flyte.running"] if step["flyte"] else [])]
    # Its packages are imported first, and then it is read as if it were their next line.
    package = module.rpartition(".")[0]
    source = f"import {package}\n".encode() if package else b""
    if path := own_file(module, roots):
        own_package = module if path.endswith("__init__.py") else package
        preloads += find_preloads(source + read(path), name, roots, own_package)
    return Program(
        "step", python, 1, roots, preloads, os.path.normpath(f"{codebase}/{step['folder']}")
    )


def server_variables(program: Program, env: dict[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if not OF_ONE_ATTEMPT.fullmatch(name)}
    return {**kept, **program.variables}

"""Installs a step's `packages` in a pod. For a process, the executor builds an environment."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from refloat.steps.errors import Fatal

INSTALL_FAILED = "cannot install the step's packages: "
"""The executor recognises this failure by these words, and has it judged as its own install is."""


def main(packages: str) -> int:
    """A worker pod installs them once, before its first step."""
    try:
        _install(json.loads(packages), os.getcwd(), is_quiet=False)
    except Fatal as error:
        from refloat.steps.failures import declare

        declare(error, os.getcwd(), is_fatal=True)
        return 1
    return 0


def install_and_restart(step: dict[str, Any], file: str) -> None:
    """Python starts again, because it looks for folders of packages only as it starts."""
    _install(step["install"], os.path.dirname(file), is_quiet=bool(step["debugger"]))
    with open(installed := file.removesuffix(".json") + "-installed.json", "w") as stream:
        json.dump(step | {"install": []}, stream)
    os.execv(sys.executable, [sys.executable, *sys.argv[:-1], installed])


def _install(packages: list[str], folder: str, *, is_quiet: bool) -> None:
    requirements = os.path.join(folder, "requirements.txt")
    with open(requirements, "w", encoding="utf-8") as stream:
        stream.write("\n".join(packages))
    settings = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    options = ["--disable-pip-version-check", "--no-warn-script-location", "--no-input"]
    options += ["--quiet"] if is_quiet else []
    argv = [sys.executable, "-m", "pip", "install", *options, "-r", requirements]
    with tempfile.TemporaryFile("w+", errors="replace", dir=folder) as errors:
        code = subprocess.call(argv, stderr=errors, env=settings | dict(os.environ))
        errors.seek(0)
        lines = errors.read().splitlines()
    print(*lines, sep="\n", file=sys.stderr, flush=True)
    if code != 0:
        telling = [line for line in lines if line.startswith(("ERROR", "WARNING: Retrying"))]
        raise Fatal(INSTALL_FAILED + " ".join((telling or lines)[-3:]))

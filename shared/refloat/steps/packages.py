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


def install_and_restart(step: dict[str, Any], file: str) -> None:
    """Python starts again, because it looks for folders of packages only as it starts."""
    requirements = os.path.join(os.path.dirname(file), "requirements.txt")
    with open(requirements, "w", encoding="utf-8") as stream:
        stream.write("\n".join(step["install"]))
    settings = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    options = ["--disable-pip-version-check", "--no-warn-script-location", "--no-input"]
    options += ["--quiet"] if step["debugger"] else []
    argv = [sys.executable, "-m", "pip", "install", *options, "-r", requirements]
    with tempfile.TemporaryFile("w+", errors="replace", dir=os.path.dirname(file)) as errors:
        code = subprocess.call(argv, stderr=errors, env=settings | dict(os.environ))
        errors.seek(0)
        lines = errors.read().splitlines()
    print(*lines, sep="\n", file=sys.stderr, flush=True)
    if code != 0:
        telling = [line for line in lines if line.startswith(("ERROR", "WARNING: Retrying"))]
        raise Fatal(INSTALL_FAILED + " ".join((telling or lines)[-3:]))
    with open(installed := file.removesuffix(".json") + "-installed.json", "w") as stream:
        json.dump(step | {"install": []}, stream)
    os.execv(sys.executable, [sys.executable, *sys.argv[:-1], installed])

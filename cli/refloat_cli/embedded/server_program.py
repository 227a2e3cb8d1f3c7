"""Finds a nats-server program that is new enough to sync each write to disk."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Final

from refloat.common.errors import Unreachable
from refloat.config.embedded_endpoint import SYNCING_VERSION

_SYSTEM_FOLDERS: Final = ("/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin")
"""Where packages install the program. A user's PATH often lacks these."""
_HOW_TO_INSTALL: Final = (
    "Install it with `sudo apt install nats-server` (Debian 13, Ubuntu 24.04 or later), "
    "`brew install nats-server`, or from https://nats.io/download. On Debian 12, "
    "`scripts/nats {folder}` in Refloat's source does it without root. "
    "Or set REFLOAT_NATS_URL to a server that is running."
)


def find_server(chosen: Path | None = None) -> str:
    """The path of the first suitable program, or of the one that the user has `chosen`.

    Raises Unreachable, with how to install one, if there is none.
    """
    name, beside_python = str(chosen or "nats-server"), str(Path(sys.executable).parent)
    folders = (*os.get_exec_path(), beside_python, *_SYSTEM_FOLDERS)
    found = filter(None, (shutil.which(name, path=folder) for folder in folders))
    # The path is not resolved, so that a link keeps its name.
    programs = list(dict.fromkeys(map(os.path.abspath, found)))
    unsuitable = []
    for program in programs[:1] if chosen else programs:
        version = version_of(program)
        if version and version >= SYNCING_VERSION:
            return program
        why_not = f"is version {_dotted(version)}" if version else "does not tell its version"
        unsuitable.append(f"{program} {why_not}")
    fix = _HOW_TO_INSTALL.format(folder=beside_python)
    if chosen:
        fix = f"Change or unset REFLOAT_NATS_SERVER. {fix}"
    raise Unreachable(
        f"{', and '.join(unsuitable) or f'cannot find {name}'}. Refloat keeps its state in "
        f"nats-server, and needs {_dotted(SYNCING_VERSION)} or later to sync each write. {fix}"
    )


def version_of(program: str) -> tuple[int, ...] | None:
    try:
        done = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb"nats-server: v(\d+)\.(\d+)\.(\d+)", done.stdout)
    return tuple(map(int, match.groups())) if match else None


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))

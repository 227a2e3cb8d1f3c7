"""Saves the environment of the shell that submitted a run, for the command that later runs it.

With `refloat run`, a task's process inherits the shell's variables. A run that is only submitted on
the same machine should give the same result, so the submitting command saves its variables in a
private file in the home folder. Credentials are never saved. A task gets those from the command
that runs it.
"""

import json
import os
from pathlib import Path

from refloat.common.credentials import credentials_in
from refloat.config.embedded_endpoint import write_private


def save(home: Path, run_id: str) -> None:
    """Save this process's variables, except for credentials and Refloat's and NATS's settings."""
    credentials = credentials_in(os.environ)
    kept = {
        name: value
        for name, value in os.environ.items()
        if name and name not in credentials and not name.upper().startswith(("REFLOAT_", "NATS_"))
    }
    (home / "variables").mkdir(mode=0o700, exist_ok=True)
    write_private(_file(home, run_id), json.dumps(kept))


def load(home: Path, run_id: str) -> dict[str, str]:
    try:
        return dict(json.loads(_file(home, run_id).read_bytes()))
    except FileNotFoundError:
        return {}


def remove(home: Path, run_id: str) -> None:
    _file(home, run_id).unlink(missing_ok=True)


def _file(home: Path, run_id: str) -> Path:
    return home / "variables" / f"{run_id}.json"

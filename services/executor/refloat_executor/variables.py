"""The variables of the shell that submitted a run, for whichever command later runs its tasks.

With `refloat run` a process inherits the shell's variables. So that `refloat submit` gives the same
result, it leaves those that the pipeline names in a private file of the home. Credentials are never
written down, so a task gets those from the command that runs it.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from refloat.endpoint import write_private
from refloat_executor.masking import credentials_in
from refloat_executor.process.words import named_variables, words_of


def save(
    home: Path, run_id: str, texts: Iterable[str | bytes], shell: Mapping[str, str]
) -> list[str]:
    """Gives the names of the credentials that were left out."""
    named = named_variables([words_of(text) for text in texts], shell) & shell.keys()
    values = {name: shell[name] for name in named if not name.startswith(("REFLOAT_", "NATS_"))}
    left_out = credentials_in(values)
    (home / "variables").mkdir(mode=0o700, exist_ok=True)
    kept = {name: value for name, value in values.items() if name not in left_out}
    write_private(_file(home, run_id), json.dumps(kept))
    return sorted(left_out)


def load(home: Path, run_id: str) -> dict[str, str]:
    try:
        return dict(json.loads(_file(home, run_id).read_bytes()))
    except FileNotFoundError:
        return {}


def remove(home: Path, run_id: str) -> None:
    _file(home, run_id).unlink(missing_ok=True)


def _file(home: Path, run_id: str) -> Path:
    return home / "variables" / f"{run_id}.json"

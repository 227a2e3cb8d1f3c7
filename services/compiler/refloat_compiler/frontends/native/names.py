"""The rules for the names of tasks, parameters and outputs."""

import re
from typing import Final

from refloat.common.problems import quote
from refloat.documents.fields import Place

_NAME: Final = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,127}")
_OUTPUT: Final = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def named_entries(place: Place | None) -> dict[str, Place]:
    """A mapping's entries. The keys are checked, because they become parts of ids and paths."""
    entries = place.entries() if place else {}
    # An output is a file, so its name may have an extension.
    of_outputs = place is not None and place.path.rpartition(".")[2] == "outputs"
    for name, entry in entries.items():
        if not (_OUTPUT if of_outputs else _NAME).fullmatch(name):
            signs = "_, - and dots" if of_outputs else "_ and -"
            fix = f"Use up to 128 letters, digits, {signs}, and start with a letter, a digit or _."
            entry.problem(f"{quote(name)} is not a valid name", fix)
    return entries

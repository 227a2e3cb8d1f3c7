"""The rules for the names of tasks, parameters, outputs, variables and secrets."""

import re
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat.documents.fields import Place

_NAME: Final = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,127}")
_OUTPUT: Final = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_VARIABLE: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_SECRET: Final = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_SECRET_KEY: Final = re.compile(r"(?!\.$|\.\.)[A-Za-z0-9._-]{1,253}")
_SET_BY_REFLOAT: Final = (
    "REFLOAT_RUN_ID",
    "REFLOAT_NODE_ID",
    "REFLOAT_ATTEMPT",
    "REFLOAT_OUTPUTS",
    "REFLOAT_FAILURE",
    "REFLOAT_CHECKPOINT",
)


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


def check_variable(name: str, place: Place) -> None:
    if not _VARIABLE.fullmatch(name):
        place.problem(f"{quote(name)} is not a variable name", "Use letters, digits and _.")
    elif name in _SET_BY_REFLOAT:
        place.problem(f"{name} is set by Refloat", "Use another name.")


def secret_name(text: str) -> str:
    if not _SECRET.fullmatch(text):
        raise Invalid(f"{quote(text)} is not a secret's name", "Use a-z, digits, - and dots.")
    return text


def secret_key(text: str) -> str:
    if not _SECRET_KEY.fullmatch(text):
        raise Invalid(f"{quote(text)} is not a secret's key", "Use letters, digits, _, - and dots.")
    return text

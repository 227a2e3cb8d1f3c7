"""Keeps secrets out of an attempt's outputs, which the journal holds for good.

A value that later tasks read cannot be masked, because they would compute with the mask. So an
attempt that writes a secret to such a value fails.
"""

from collections.abc import Iterator
from typing import Final

from refloat.events import Facts
from refloat.model import Json
from refloat.values import is_artifact, to_text
from refloat_executor.failures import facts
from refloat_executor.masking import Mask

_TELLING: Final = 8
"""A shorter secret, such as a user's name, may well be part of an innocent value."""


def leak_in(outputs: dict[str, Json], mask: Mask) -> Facts | None:
    for name, value in outputs.items() if mask else ():
        for text in _texts(value):
            if source := mask.found_in(text, _TELLING):
                return facts("collect", "OutputHoldsSecret", f"output {name} holds {source}")
    return None


def masked(outputs: dict[str, Json], mask: Mask, *, values: bool) -> dict[str, Json]:
    """`outputs` with their artifacts' metadata masked, and with `values` all the rest too."""

    def hide(value: Json) -> Json:
        if is_artifact(value):
            return value | {"metadata": mask.json(value["metadata"])}
        if isinstance(value, list):
            return [hide(item) for item in value]
        if values and leak_in({"": value}, mask):
            return mask.text(to_text(value))
        return value

    return {name: hide(value) for name, value in outputs.items()} if mask else outputs


def _texts(value: Json) -> Iterator[str]:
    if is_artifact(value):
        return
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
    elif not isinstance(value, bool | None):
        yield to_text(value)

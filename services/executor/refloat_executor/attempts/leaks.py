"""Keeps secrets out of an attempt's outputs, which are written to the run's journal.

A value that later tasks read cannot be masked, because they would compute with the `***`. So an
attempt that writes a secret to such a value fails. An artifact's metadata, and values that are only
kept for display, are masked.
"""

import re
from collections.abc import Collection, Iterator
from typing import Final

from refloat.common.model import Json
from refloat.common.values import is_artifact, to_text
from refloat.protocol.events import Facts
from refloat_executor.failures import facts
from refloat_executor.masking import Mask

_SHORTEST_SUBSTRING: Final = 8
"""A shorter secret is a leak only if it is the whole value.

Such a secret, a user's name for example, may well be part of a harmless value.
"""


def find_leak(outputs: dict[str, Json], mask: Mask, ignored: Collection[str] = ()) -> Facts | None:
    """The failure to report if an output holds a secret. Sources in `ignored` do not count."""
    if not mask:
        return None
    for name, value in outputs.items():
        for text in _texts(value):
            if source := mask.found_in(text, _SHORTEST_SUBSTRING, ignored):
                return facts("collect", "OutputHoldsSecret", f"output {name} holds {source}")
    return None


def masked(outputs: dict[str, Json], mask: Mask, *, mask_values: bool) -> dict[str, Json]:
    """`outputs` with each artifact's metadata masked, and with `mask_values` the rest too."""

    def hide(value: Json) -> Json:
        if is_artifact(value):
            uri = value["uri"]
            if mask_values and find_leak({"": value}, mask):
                uri = mask.text(uri)
            return value | {"uri": uri, "metadata": mask.json(value["metadata"])}
        if isinstance(value, dict) and not mask_values:
            return {key: hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [hide(item) for item in value]
        if mask_values and find_leak({"": value}, mask):
            return mask.text(to_text(value))
        return value

    return {name: hide(value) for name, value in outputs.items()} if mask else outputs


def _texts(value: Json) -> Iterator[str]:
    """Each piece of text in a value that must be searched for secrets."""
    if is_artifact(value):
        # A URI has its credentials before the host or in the query. The rest is not searched, since
        # a name in its path may equal a secret by chance.
        yield from re.findall(r"(?<=://)[^/]*@|\?.*", value["uri"] or "")
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
    elif not isinstance(value, bool | None):
        yield to_text(value)

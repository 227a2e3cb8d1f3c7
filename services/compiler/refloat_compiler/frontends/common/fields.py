"""Helpers to read a document whose fields may be missing, and to build or merge documents.

`child`, `entries`, `items`, `text` and `flag` follow keys down from a place. They accept None, and
return an empty value if a key is missing. `number` and `choice` make converters for `Place.read`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import from_text
from refloat.documents import yaml_tree
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar, Sequence, Tree

_PLACEHOLDER: Final = re.compile(r"\$?\{\{[^\n]{0,2000}?\}\}|\$\{trial[^{}\n]*\}")
_MASK: Final = re.compile(r"placeholder0x([0-9]+)x0")
_MERGED_BY: Final = {
    **dict.fromkeys(("env", "volumes", "initContainers", "sidecars", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
}
"""The lists in a pod that `overlay` merges, each with the key that identifies an item."""


def child(place: Place | None, *keys: str) -> Place | None:
    for key in keys:
        place = place.entries().get(key) if place else None
    return place


def entries(place: Place | None, *keys: str) -> dict[str, Place]:
    found = child(place, *keys)
    return found.entries() if found else {}


def text(place: Place | None, *keys: str) -> str:
    found = child(place, *keys)
    return "" if found is None or found.is_null else found.text() or ""


def flag(place: Place | None, key: str) -> bool:
    return text(place, key).lower() == "true"


def integer(place: Place) -> int:
    return int(place.read(lambda number: from_text(number, "int")) or 0)


def items(place: Place | None, *keys: str) -> list[Place]:
    found = child(place, *keys)
    return found.items() if found else []


def kinds_of(documents: list[Place]) -> set[str]:
    """The Kubernetes `kind` of each document in a file."""
    return {text(each, "kind") for each in documents if each.is_mapping}


def make_place(at: Place, value: object) -> Place:
    """A place for a value made of dicts, lists, text and other places, as if written at `at`.

    This lets a front end rewrite part of a document and still report problems on the user's lines.
    """
    return replace(at, tree=_tree(value, at.line))


def overlay(top: Place, base: Place | None, key: str = "") -> Place:
    """Merge `top` over `base`.

    Mappings are merged by key, and the lists in `_MERGED_BY` by item. Anywhere else `top` wins.
    `key` is the name of the field that holds the two values.
    """
    if base and top.is_list and base.is_list and (by := _MERGED_BY.get(key)):
        own = {text(each, by) for each in top.items()}
        return make_place(
            top, [*(each for each in base.items() if text(each, by) not in own), *top.items()]
        )
    if base is None or not (top.is_mapping and base.is_mapping):
        return top
    under = base.entries()
    return make_place(
        top, under | {k: overlay(v, under.get(k), k) for k, v in top.entries().items()}
    )


def parse_embedded(place: Place, source: str) -> Place | None:
    """Parse a mapping that is written as YAML inside a string, and may hold placeholders.

    It is parsed before the placeholders are filled, so that no value can change its structure. A
    placeholder such as `{{x}}` would itself parse as YAML, so each is masked by a plain word and
    put back afterwards. Returns None after reporting a problem.
    """
    found: list[str] = []

    def mask(match: re.Match[str]) -> str:
        found.append(match[0])
        return f"placeholder0x{len(found) - 1}x0"

    def unmask(written: str) -> str:
        return _MASK.sub(lambda m: found[int(m[1])] if int(m[1]) < len(found) else m[0], written)

    def relocated(tree: Tree) -> Tree:
        line = place.line + tree.line
        if isinstance(tree, Scalar):
            return Scalar(line, unmask(tree.text), tree.plain)
        if isinstance(tree, Sequence):
            return Sequence(line, [relocated(item) for item in tree.items])
        for key in filter(_MASK.search, tree.entries):
            place.problem(f"the key {unmask(key)} is computed", "Only a value can be.")
        lines = {key: place.line + number for key, number in tree.key_lines.items()}
        return yaml_tree.Mapping(line, {k: relocated(v) for k, v in tree.entries.items()}, lines)

    try:
        trees, faults = yaml_tree.parse(_PLACEHOLDER.sub(mask, source))
    except yaml_tree.Unreadable as error:
        trees, faults = [], [error.problem]
    for fault in faults:
        replace(place, line=place.line + (fault.line or 0)).problem(
            unmask(fault.message), fault.fix
        )
    if len(trees) == 1 and isinstance(trees[0], yaml_tree.Mapping):
        return replace(place, tree=relocated(trees[0]))
    if not faults:
        place.problem(
            "this is not one YAML mapping", "Write it out, with placeholders only as values."
        )
    return None


def _tree(value: object, line: int) -> Tree:
    if isinstance(value, Place):
        return value.tree
    if isinstance(value, Mapping):
        lines = {key: item.line if isinstance(item, Place) else line for key, item in value.items()}
        files = {k: v.file for k, v in value.items() if isinstance(v, Place) and v.file}
        return yaml_tree.Mapping(line, {k: _tree(v, line) for k, v in value.items()}, lines, files)
    if isinstance(value, list):
        return Sequence(line, [_tree(item, line) for item in value])
    return Scalar(line, str(value), plain=False)


def choice(*choices: str) -> Callable[[str], Json]:
    """A converter that accepts only one of `choices`."""

    def read(text: str) -> Json:
        if text not in choices:
            raise Invalid(
                f"{quote(text)} is not one of the choices", suggest(text, choices, "choices")
            )
        return text

    return read

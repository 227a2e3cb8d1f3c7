"""Finds unquoted numbers that may be meant as text, since a number does not keep its spelling.

In YAML the version 3.10 is the number 3.1. A number that looks like a version or an id is refused
where it is written. Any other number whose spelling would change, such as 0.10, is refused only
when an expression puts it inside a longer word, such as a file name.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Final

from refloat.common.problems import quote
from refloat.common.values import to_text
from refloat.documents import yaml_tree
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.plan.terms import Address
from refloat_compiler.frontends.common.params import Param

_LIKE_A_NAME: Final = re.compile(
    r"[1-9][0-9]*\.[1-9][0-9]*0"  # A version: 3.10.
    r"|0[0-9]+"  # A month or an id: 007.
    r"|(?=.{7})[0-9]+e[0-9]+|[0-9]{41,}"  # A commit, or a key: 1234e56.
)
_BEFORE_IN_WORD: Final = re.compile(r"([\w./@-]|\w:|[=<>~!]=)\Z")
_AFTER_IN_WORD: Final = re.compile(r"[\w/@-]|\.\w")


def scalars(place: Place, keys: Address = ()) -> Iterator[tuple[Address, Place]]:
    """Each scalar under `place`, with the map keys that lead to it. List indexes are left out."""
    if place.is_mapping:
        for key, item in place.entries().items():
            yield from scalars(item, (*keys, key))
    elif place.is_list:
        for item in place.items():
            yield from scalars(item, keys)
    else:
        yield keys, place


def respelled(place: Place) -> str | None:
    """The text that the number at `place` turns into, if that differs from how it is written."""
    if not (isinstance(place.tree, Scalar) and type(value := place.value()) in (int, float)):
        return None
    written, shown = place.tree.text, to_text(value)
    # A number with a signed exponent, or one so small that it is printed with one, is surely meant
    # as a number.
    is_quantity = re.search(r"[eE][-+]", written) or "e-" in shown
    return None if is_quantity or written == shown else shown


def check_spelling(place: Place) -> None:
    """Refuse a bare number that looks like a version or an id."""
    if (shown := respelled(place)) and _LIKE_A_NAME.fullmatch(written := place.text() or ""):
        place.problem(ambiguity(written, shown), how_to_write(written, shown))


def is_in_word(before: str, after: str) -> bool:
    """Whether a value between these two texts is part of a longer word, as in `v0.10/model`.

    The value in `--lr=0.10` is not.
    """
    return bool(_BEFORE_IN_WORD.search(before[-2:]) or _AFTER_IN_WORD.match(after))


def ambiguity(written: str, shown: str) -> str:
    return f"{written[:100]} is ambiguous: as a number it becomes {shown}"


def how_to_write(written: str, shown: str) -> str:
    return f"If it is text, put it in quotes: {quote(written)}. If it is a number, write {shown}."


def parameter_values(listed: Place | None, params: dict[str, Param]) -> dict[Address, Place | None]:
    """The place of each parameter's value, leaving out those whose type settles what is meant."""
    found: dict[Address, Place | None] = {}
    for name, place in (listed.entries() if listed else {}).items():
        param, fields = params[name], place.entries() if place.is_mapping else {}
        if param.type in ("str", "path") or ("type" in fields and param.type in ("int", "float")):
            continue
        value = fields.get("default", place) if param.given is None else _given(place, param)
        found["params", name] = value
    return found


def _given(declared: Place, param: Param) -> Place | None:
    """A place for a value from the command line, as if it were written in the file.

    Returns None for a value that was not given as text, because its spelling is already lost.
    """
    if not isinstance(param.given, str):
        return None
    text = param.given.strip()
    if text.startswith(("[", "{")):
        with suppress(yaml_tree.Unreadable):
            trees, _ = yaml_tree.parse(text)
            return _on_line(replace(declared, tree=trees[0]), declared.line)
        return None
    if param.type in ("int", "float") and _LIKE_A_NAME.fullmatch(text):
        shown = to_text(int(text) if text.isdigit() and len(text) < 100 else float(text))
        fix = f"If it is text, declare the parameter with `type: str`. If not, give {shown}."
        if shown != text:
            declared.problem(f"the given value {ambiguity(text, shown)}", fix)
        return None
    return replace(declared, tree=Scalar(declared.line, text, plain=True))


def _on_line(place: Place, line: int) -> Place:
    """Put a whole value on `line`, because a given value's own lines mean nothing in the file."""
    pending = [place.tree]
    while pending:
        tree = pending.pop()
        tree.line = line
        if isinstance(tree, yaml_tree.Mapping):
            tree.key_lines = dict.fromkeys(tree.key_lines, line)
            pending += tree.entries.values()
        elif isinstance(tree, yaml_tree.Sequence):
            pending += tree.items
    return place

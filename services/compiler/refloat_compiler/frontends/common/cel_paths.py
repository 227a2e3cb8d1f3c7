"""Builds CEL that follows a path through a resource, in which any field may be missing.

Argo and Katib write conditions on a resource in their own path languages. In those a missing or
mistyped field makes a test false, but in CEL it is an error. So each expression that is built here
evaluates to a list. The list holds the value that the path leads to, or is empty if there is none.
The functions take such an expression as `found`.
"""

import json
import re
from contextlib import suppress
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat.common.values import from_text

ROOT: Final = "[self]"


def step(found: str, key: str) -> str:
    """The expression for one key further. A key of digits is an index into a list."""
    name = json.dumps(key)
    if re.fullmatch(r"[0-9]{1,9}", key):
        return f"{found}.filter(v, type(v) == list && size(v) > {int(key)}).map(v, v[{int(key)}])"
    return f"{found}.filter(v, type(v) == map && {name} in v).map(v, v[{name}])"


def follow(found: str, keys: list[str]) -> str:
    if len(keys) > 12 or not all(keys):
        raise Invalid(
            f"{quote('.'.join(keys))} is not a path", "Write up to 12 keys, with dots between."
        )
    for key in keys:
        found = step(found, key)
    return found


def comparison(found: str, sign: str, written: str, *, text: bool = True) -> str:
    """CEL that compares the value at `found` with `written`, using the operator `sign`.

    `written` is read as text, a number or a bool, according to the type of the value. With
    `text=False`, a value that is text never matches.
    """
    tests = []
    if text:
        tests.append(f"type(v) == string && v {sign} {json.dumps(written, ensure_ascii=False)}")
    with suppress(Invalid):
        number = from_text(written, "float")
        tests.append(f"(type(v) == int || type(v) == double) && double(v) {sign} {number:f}")
    if written in ("true", "false") and sign in ("==", "!="):
        tests.append(f"type(v) == bool && v {sign} {written}")
    return f"{found}.exists(v, {' || '.join(tests) or 'false'})"

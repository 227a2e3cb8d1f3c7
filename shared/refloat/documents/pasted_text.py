"""Recognises what copying from a web page or a chat leaves in a file: odd spaces and code fences.

YAML takes an odd space for a letter, so its own error is about something else, or there is none.
An odd space in quotes, in a block of text or inside a value is the user's own, and is left alone.
"""

import re
import unicodedata
from typing import Final, NamedTuple

_ODD: Final = "[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
_ODD_SPACE: Final = re.compile(_ODD)
_AS_SYNTAX: Final = re.compile(rf"""[ \t-]*(?:[\w"'./-]+ *:[ |>-]*)?{_ODD}""")
"""An odd space that stands as indentation, after a list's dash or after a key."""
_AFTER_A_VALUE: Final = re.compile(rf"""["'\]}}] *,? *{_ODD}+ *(#.*)?$""")
_FENCE: Final = re.compile(r"```|~~~")


class Remnant(NamedTuple):
    line: int
    message: str
    fix: str


def in_scalar(text: str, line: int, *, is_key: bool, follows_key: bool) -> Remnant | None:
    """Look at a scalar that has no quotes. With `follows_key` it is on the line of its key."""
    if text.isascii():
        return None
    if follows_key:
        found = _ODD_SPACE.match(text)
    else:
        found = _AS_SYNTAX.match(text) or (_ODD_SPACE.match(text[-1]) if is_key else None)
    return _odd_space(line, found[0]) if found else None


def behind_error(lines: list[str], suspects: list[int]) -> Remnant | None:
    """Look for the cause of a syntax error. `suspects` are the indexes of its lines."""
    for index, line in enumerate(lines):
        if _FENCE.match(line.lstrip() if index in suspects else line):
            fix = "Remove the fence's two lines, and any text outside them."
            return Remnant(index + 1, "this line is a Markdown code fence, and not YAML", fix)
    # The parser reads a broken key as text, and fails only at the next line that has any.
    before = (n for n in reversed(range(min(suspects))) if lines[n].strip(" \t")[:1] not in "#")
    for index in (next(before, suspects[0]), *sorted(suspects)):
        line = lines[index][:1000]
        if found := _AS_SYNTAX.match(line) or _AFTER_A_VALUE.search(line):
            return _odd_space(index + 1, found[0])
    return None


def _odd_space(line: int, text: str) -> Remnant:
    character = _ODD_SPACE.findall(text)[0]
    name = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
    fix = "Replace each one in the file by a plain space. If it is meant, put the text in quotes."
    return Remnant(line, f"the line has the character {name}, which YAML takes for a letter", fix)

"""Reads JSON as Go does, and writes values in Go's three ways: as JSON, `%v` and `%q`."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.values import from_text

_UNSAFE_IN_HTML: Final = re.compile("[<>&\u2028\u2029]")
_LINE_SEPARATORS: Final = re.compile("[\u2028\u2029]")
_SHORT_ESCAPES: Final = dict(zip('\a\b\f\n\r\t\v"\\', 'abfnrtv"\\', strict=True))


def from_json(text: str) -> Json:
    """Parse JSON with every number as a float, as Go does. That shows when one is printed."""
    return _with_floats(from_text(text, "json") if isinstance(text, str) else text)


def to_json(value: Json, *, for_html: bool = True, indent: str = "") -> str:
    """Write JSON as Go does: with sorted keys, and with no `.0` on a whole float."""
    return escaped(_json(value, indent, "\n" if indent else ""), for_html=for_html)


def escaped(text: str, *, for_html: bool = True) -> str:
    """Add the escapes that Go's encoder puts into JSON text.

    Go always escapes Unicode's line and paragraph separators, and by default also `<`, `>` and `&`.
    """
    pattern = _UNSAFE_IN_HTML if for_html else _LINE_SEPARATORS
    return pattern.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def to_text(value: Json) -> str:
    """Return the text that replaces `{{= … }}` when the expression has this value."""
    if value is None:
        raise Invalid("an expression gives nil", "Give it a value to fall back on, with ??.")
    return value if isinstance(value, str) else to_json(value)


def printed(value: Json) -> str:
    """Format a value as Go's `%v` does."""
    match value:
        case None:
            return "<nil>"
        case str():
            return value
        case list():
            return f"[{' '.join(map(printed, value))}]"
        case dict():
            return f"map[{' '.join(f'{key}:{printed(value[key])}' for key in sorted(value))}]"
        case float() if value and not 1e-4 <= abs(value) < 1e6:
            return _with_exponent(value, digits=2)
    return to_json(value)


def quoted(text: str) -> str:
    """Put text in quotes as Go's `%q` does."""

    def escape(character: str) -> str:
        code = ord(character)
        if character in _SHORT_ESCAPES:
            return "\\" + _SHORT_ESCAPES[character]
        if character.isprintable():
            return character
        if code < 0x80:
            return f"\\x{code:02x}"
        return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

    return f'"{"".join(map(escape, text))}"'


def unescaped(text: str) -> str:
    """Resolve JSON's backslash escapes. Text that is not valid inside a JSON string is kept."""
    with suppress(Invalid):
        return str(from_text(f'"{text}"', "json"))
    return text


def without_exponent(number: float) -> str:
    """Write a float with no exponent, in the fewest digits that parse back to the same number."""
    return format(Decimal(repr(number)).normalize(), "f")


def _with_exponent(number: float, digits: int) -> str:
    """Write a float in scientific notation, with at least `digits` digits in the exponent."""
    mantissa, _, exponent = format(Decimal(repr(number)).normalize(), "e").partition("e")
    return f"{mantissa}e{int(exponent):+0{digits + 1}d}"


def _json(value: Json, indent: str, margin: str) -> str:
    """`indent` is one level of indentation, and `margin` is what starts a line at this level."""
    inner = margin + indent
    if isinstance(value, float):
        is_written_in_full = not value or 1e-6 <= abs(value) < 1e21
        return without_exponent(value) if is_written_in_full else _with_exponent(value, digits=1)
    if isinstance(value, list) and value:
        items = (inner + _json(item, indent, inner) for item in value)
        return f"[{','.join(items)}{margin}]"
    if isinstance(value, dict) and value:
        colon = ": " if indent else ":"
        entries = (
            inner + _json(key, "", "") + colon + _json(value[key], indent, inner)
            for key in sorted(value)
        )
        return f"{{{','.join(entries)}{margin}}}"
    return json.dumps(value, ensure_ascii=False)


def _with_floats(value: Json) -> Json:
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    return float(value) if type(value) is int else value


OPERATORS: Final[dict[str, Callable[..., Json]]] = {
    "go.text": to_text,
    "go.print": printed,
    "go.json": to_json,
    "go.unescape": unescaped,
}

"""The items of an Argo loop, and the outputs that are gathered from them.

Argo never parses an item, so `0.10` and `3e4` reach a step as they were written. An item here is
therefore its own JSON text, with the spaces between its tokens removed.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import from_text
from refloat.expressions.golang.printing import escaped, from_json, to_json

_TOKEN: Final = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{},:]|[^\s\[\]{},:"]+')
_DEPTH_CHANGE: Final = {"[": 1, "{": 1, "]": -1, "}": -1}
_HTML_ESCAPES: Final = {"\\u003c": "<", "\\u003e": ">", "\\u0026": "&"}


def _items(text: str) -> list[str]:
    value = from_text(text, "json")
    if value is None:
        return []
    if not isinstance(value, list):
        raise Invalid(f"a loop needs a list, and got {quote(text)}", "Give it a JSON list.")
    return _split_json(text)


def _items_if_any(text: str) -> list[str]:
    with suppress(Invalid):
        return _items(text)
    return []


def _split_json(text: str) -> list[str]:
    """The items of a JSON list, or the keys and values of a map by turns."""
    members: list[str] = []
    tokens: list[str] = []
    depth = 0
    for token in _TOKEN.findall(text)[1:-1]:
        depth += _DEPTH_CHANGE.get(token, 0)
        if depth == 0 and token in (",", ":"):
            members.append("".join(tokens))
            tokens.clear()
        else:
            tokens.append(token)
    return [*members, "".join(tokens)] if tokens else members


def _entries(item: str) -> dict[str, str]:
    members = _split_json(item) if item.startswith("{") else []
    return dict(zip(map(json.loads, members[::2]), members[1::2], strict=True))


def _item_text(item: str) -> str:
    """What `{{item}}` gives. Only the outermost keys of a map are sorted."""
    if item.startswith('"'):
        return str(json.loads(item))
    if item.startswith("{"):
        entries = sorted(_entries(item).items())
        item = "{" + ",".join(f"{to_json(key)}:{value}" for key, value in entries) + "}"
    return escaped(item)


def _field(item: str, key: str) -> str:
    """What `{{item.key}}` gives. Argo takes the quotes off a string, and leaves its escapes in."""
    entries = _entries(item)
    if key not in entries:
        fix = suggest(key, entries, "keys") if entries else "Only a map has keys."
        raise Invalid(f"the item {quote(item)} has no key {quote(key)}", fix)
    text = entries[key][1:-1] if entries[key].startswith('"') else entries[key]
    return re.sub(r"\\u00(3c|3e|26)", lambda found: _HTML_ESCAPES[found[0]], text)


def _item_in_expression(item: str) -> Json:
    """What `item` is in an expression: text, or a map of texts."""
    return {key: _field(item, key) for key in _entries(item)} or _item_text(item)


def _gather_results(texts: list[str | None]) -> str:
    """A result that is not JSON is gathered as a string. Argo itself would fail on it."""

    def as_json(text: str) -> str:
        with suppress(Invalid):
            from_text(text, "json")
            return escaped("".join(_TOKEN.findall(text)))
        return to_json(text)

    return f"[{','.join(as_json(text) for text in texts if text is not None)}]"


def _gather_parameter(texts: list[str | None]) -> str:
    """The values of one output parameter. They are parsed only if all are lists or maps."""
    given = [text for text in texts if text is not None]
    with suppress(Invalid):
        parsed = [from_json(text) for text in given]
        if all(isinstance(each, list | dict) for each in parsed):
            return to_json(parsed)
    return to_json(given)


def _gather_all_parameters(names: list[str], *columns: list[str | None]) -> str:
    """All the output parameters, as one map for each item that has them."""
    rows = (row for row in zip(*columns, strict=True) if None not in row)
    return to_json([dict(zip(names, row, strict=True)) for row in rows])


OPERATORS: Final[dict[str, Callable[..., Json]]] = {
    "loop.items": _items,
    "loop.itemsIfAny": _items_if_any,
    "loop.item": _item_text,
    "loop.field": _field,
    "loop.value": _item_in_expression,
    "loop.results": _gather_results,
    "loop.values": _gather_parameter,
    "loop.records": _gather_all_parameters,
}

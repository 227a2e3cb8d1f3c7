"""Splits the list of an Argo loop into items, and gathers the outputs of the items.

Argo never parses the numbers in an item, so `0.10` and `3e4` reach a container as they were
written. To match that, an item here is its own JSON text, with only the spaces between its tokens
removed.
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
    """Return the JSON text of each item of a JSON list. `null` is an empty list."""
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
    """Return the JSON text of a list's items, or of a map's keys and values in turn."""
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
    """Return the JSON text of each value of a map, by key. An item that is no map has none."""
    members = _split_json(item) if item.startswith("{") else []
    return dict(zip(map(json.loads, members[::2]), members[1::2], strict=True))


def _item_text(item: str) -> str:
    """Return the text of `{{item}}`. As in Argo, only the outermost keys of a map are sorted."""
    if item.startswith('"'):
        return str(json.loads(item))
    if item.startswith("{"):
        entries = sorted(_entries(item).items())
        item = "{" + ",".join(f"{to_json(key)}:{value}" for key, value in entries) + "}"
    return escaped(item)


def _field(item: str, key: str) -> str:
    """Return the text of `{{item.key}}`. Argo removes a string's quotes, but keeps its escapes."""
    entries = _entries(item)
    if key not in entries:
        fix = suggest(key, entries, "keys") if entries else "Only a map has keys."
        raise Invalid(f"the item {quote(item)} has no key {quote(key)}", fix)
    text = entries[key][1:-1] if entries[key].startswith('"') else entries[key]
    return re.sub(r"\\u00(3c|3e|26)", lambda found: _HTML_ESCAPES[found[0]], text)


def _item_in_expression(item: str) -> Json:
    """Return the value of `item` inside `{{= … }}`, which is text or a map of texts."""
    return {key: _field(item, key) for key in _entries(item)} or _item_text(item)


def _gather_results(texts: list[str | None]) -> str:
    """Gather each item's `result` into a JSON list.

    A result that is not JSON is added as a string, where Argo itself would fail.
    """

    def as_json(text: str) -> str:
        with suppress(Invalid):
            from_text(text, "json")
            return escaped("".join(_TOKEN.findall(text)))
        return to_json(text)

    return f"[{','.join(as_json(text) for text in texts if text is not None)}]"


def _gather_parameter(texts: list[str | None]) -> str:
    """Gather one output parameter of each item into a JSON list.

    The values are parsed only if all of them are lists or maps. Otherwise they are added as
    strings.
    """
    given = [text for text in texts if text is not None]
    with suppress(Invalid):
        parsed = [from_json(text) for text in given]
        if all(isinstance(each, list | dict) for each in parsed):
            return to_json(parsed)
    return to_json(given)


def _gather_all_parameters(names: list[str], *columns: list[str | None]) -> str:
    """Gather all output parameters into a JSON list, with a map for each item that has them all."""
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

"""Takes the large values out of a message's JSON, and puts them back. It does no I/O of its own.

A text, list or mapping of `VALUE_BYTES` or more becomes a blob that is named by its digest. So it
is stored once for each run, wherever it stands and however many messages hold it. Values are taken
out from the inside outwards, which lets a list of large values share its items too.

A blob, and a message's field `shared`, each hold a *form*:

    {"value": {"inputs": {"n": 3, "text": null}}, "holes": [[["inputs", "text"], "<digest>"]]}

The holes are listed beside the value and not marked in it, so no value can be mistaken for one. A
field that has holes is moved into `shared`, so no reader can mistake a hole for null.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from functools import cache, partial
from typing import Final, Generic, TypeAlias, TypeVar

import pydantic_core

from refloat.common import limits
from refloat.common.model import Json
from refloat.protocol.events import Message
from refloat.protocol.internal import ProposalRequest

T = TypeVar("T")
_Holes: TypeAlias = list[tuple[list[str | int], str]]

VALUE_BYTES: Final = 16 * limits.KIB
"""A smaller value stays in its message, as a blob costs several requests to write and to read."""
_NAMED_VALUES: Final = ("inputs", "outputs", "params", "undeclared")
"""Fields that hold values by name. The values recur in other messages, and the field does not."""
_PLAIN_FIELDS: Final = (*_NAMED_VALUES, "items")
"""The fields that can grow without limit. They hold plain JSON."""
_QUICK_ENTRIES: Final = 4096
_QUICK_CHARACTERS: Final = limits.MIB
_HOLE_BYTES: Final = 80
_BATCH: Final = 128

_to_json: Final = partial(pydantic_core.to_json, inf_nan_mode="null")


@cache
def _plain_fields(kind: type[Message]) -> tuple[str, ...]:
    return tuple(name for name in _PLAIN_FIELDS if name in kind.model_fields)


def is_quick(message: Message) -> bool:
    """Whether a message has so few values that writing its JSON takes no time to speak of."""
    for name in _plain_fields(type(message)):
        if (value := getattr(message, name)) and not is_small(value):
            return False
    return True


def is_small(whole: Json) -> bool:
    """Whether a value is small enough to be written in one call. This never looks far into it."""
    pending, entries, characters = [whole], 0, 0
    for value in pending:
        if (kind := type(value)) is str:
            characters += len(value)
        elif kind is dict or kind is list:
            if (entries := entries + len(value)) > _QUICK_ENTRIES:
                return False
            pending += value.values() if kind is dict else value
    return characters < _QUICK_CHARACTERS


def write_whole(message: Message) -> bytes:
    """Return a message's JSON, written in steps that let other threads run."""
    plain, writer = _plain_fields(type(message)), _Writer(shares=False)
    rest = message.__pydantic_serializer__.to_json(message, exclude=set(plain))
    parts = [rest[:-1]]
    for name in plain:
        parts += b",", _to_json(name), b":", writer.write(getattr(message, name))[0]
    return b"".join([*parts, b"}"])


def write_shared(
    message: Message, envelope: dict[str, Json], only: str | None = None
) -> tuple[bytes, dict[str, bytes]]:
    """Return a message's JSON without its large values, and the blobs that it needs, by digest.

    Of a field that is moved, what the `envelope` has of it stays behind. With `only`, no other
    field than that is moved.
    """
    plain, writer = _plain_fields(type(message)), _Writer(shares=True)
    fields = message.model_dump(mode="json", exclude=set(plain))
    fields |= {name: getattr(message, name) for name in plain}
    kept = {name: _to_json(value) for name, value in envelope.items()}
    moved: dict[str, bytes] = {}
    holes: _Holes = []
    for name, value in fields.items():
        if only not in (None, name):
            data, inner = _to_json(value), _Holes()
        elif name in _NAMED_VALUES:
            data, inner = writer.write_entries(value)
        elif name == "trials" and isinstance(message, ProposalRequest):
            # Its pages recur in the next request, and the list as a whole does not.
            data, inner = writer.write_items(value)
        else:
            data, inner = writer.write(value)
        (moved if inner else kept)[name] = data
        holes += _under(name, inner)
    if moved:
        kept["shared"] = _form(_mapping(moved.items()), holes)
    return _mapping(kept.items()), writer.blobs


async def read_shared(fields: dict[str, Json], value_of: Callable[[str], Awaitable[Json]]) -> Json:
    """The reverse of `write_shared`, given the value for each digest."""
    moved = await fill(fields.pop("shared"), value_of)
    return fields | moved


async def fill(form: Json, value_of: Callable[[str], Awaitable[Json]]) -> Json:
    """Fill a form's holes, and return its value."""
    for path, digest in form["holes"]:
        parent = form["value"]
        for step in path[:-1]:
            parent = parent[step]
        parent[path[-1]] = await value_of(digest)
    return form["value"]


class _Writer:
    """Writes JSON, and if it `shares`, collects the large values as `blobs`.

    One call of `to_json` holds Python's lock until it ends. An output has a limit, but a loop's
    list of them has none, so what is large is written a part at a time.
    """

    def __init__(self, *, shares: bool) -> None:
        self._shares = shares
        self.blobs: dict[str, bytes] = {}

    def write(self, value: Json) -> tuple[bytes, _Holes]:
        kind, holes = type(value), _Holes()
        is_nested = kind is list or kind is dict
        data = _to_json(value) if not is_nested or is_small(value) else b""
        if is_nested and (not data or (len(data) >= VALUE_BYTES and self._shares)):
            data, holes = self.write_items(value) if kind is list else self.write_entries(value)
        if len(data) + _HOLE_BYTES * len(holes) < VALUE_BYTES or not self._shares:
            return data, holes
        blob = _form(data, holes)
        self.blobs[digest := hashlib.sha256(blob).hexdigest()] = blob
        return b"null", [([], digest)]

    def write_entries(self, mapping: dict[str, Json]) -> tuple[bytes, _Holes]:
        if not set(map(type, mapping)) <= {str}:  # JSON makes text of such keys.
            mapping = pydantic_core.from_json(_to_json(mapping))
        entries, holes = [], _Holes()
        for key, value in mapping.items():
            data, inner = self.write(value)
            entries.append((key, data))
            if inner:
                holes += _under(key, inner)
        return _mapping(entries), holes

    def write_items(self, items: list[Json]) -> tuple[bytes, _Holes]:
        parts, holes = [], _Holes()
        for start in range(0, len(items), _BATCH):
            if is_small(batch := items[start : start + _BATCH]):
                data = _to_json(batch)
                if len(data) < VALUE_BYTES or not self._shares:
                    parts.append(data[1:-1])
                    continue
            for index, item in enumerate(batch, start):
                data, inner = self.write(item)
                parts.append(data)
                if inner:
                    holes += _under(index, inner)
        return b"".join([b"[", b",".join(parts), b"]"]), holes


def _under(step: str | int, holes: _Holes) -> _Holes:
    return [([step, *path], digest) for path, digest in holes]


def _mapping(entries: Iterable[tuple[str, bytes]]) -> bytes:
    """Unlike `+` and `%`, `join` lets other threads run while it copies much data."""
    parts = [part for key, data in entries for part in (b",", _to_json(key), b":", data)]
    return b"".join([b"{", *parts[1:], b"}"])


def _form(value: bytes, holes: _Holes) -> bytes:
    return _mapping([("value", value), ("holes", _to_json(holes))])


class Recent(Generic[T]):
    """What was last read from blobs, by their names, up to a total size."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()

    def get(self, name: str) -> T | None:
        if name not in self._entries:
            return None
        self._entries.move_to_end(name)
        return self._entries[name][0]

    def add(self, name: str, content: T, size: int) -> None:
        if name not in self._entries:
            self._entries[name] = content, size
            self._room -= size
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][1]

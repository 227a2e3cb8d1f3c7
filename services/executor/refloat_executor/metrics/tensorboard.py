"""Scalars in TensorBoard's event files.

The libraries that read them bring gRPC or numpy, for the sake of five protobuf fields.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

_WALL_TIME, _SUMMARY = 1, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOAT_VALUES, _DOUBLE_VALUES = 1, 4, 5, 6
_FORMATS: Final = {b"\x01": "<f", b"\x02": "<d", b"\x03": "<i", b"\x09": "<q"}


def read_scalars(root: Path, names: list[str]) -> Iterator[tuple[str, float]]:
    """In the order of their times. A name is a tag, a run's folder and a tag, or a tag's start."""
    found: list[tuple[float, str, str, float]] = []
    for path in sorted(root.rglob("*tfevents*")):
        folder = path.parent.relative_to(root).as_posix()
        with suppress(IndexError, struct.error, IsADirectoryError):  # It may end in mid-record.
            found.extend((time, folder, tag, value) for time, tag, value in _scalars(path))
    found.sort(key=lambda scalar: scalar[0])
    for name in names:
        exact = [
            v
            for _, folder, tag, v in found
            if name == tag or (f"/{folder}/{tag}".endswith(f"/{name}") and "/" in name)
        ]
        values = exact or [v for _, _, tag, v in found if tag.startswith(name)]
        yield from ((name, value) for value in values)


def _scalars(path: Path) -> Iterator[tuple[float, str, float]]:
    with path.open("rb") as stream:
        while header := stream.read(12):
            size = struct.unpack("<Q", header[:8])[0]
            if size > path.stat().st_size:
                return
            event = dict(_fields(stream.read(size + 4)[:size]))
            time = struct.unpack("<d", event.get(_WALL_TIME, bytes(8)))[0]
            for _, entry in _fields(event.get(_SUMMARY, b"")):
                value = dict(_fields(entry))
                if (number := _number(value)) is not None:
                    yield time, value.get(_TAG, b"").decode(errors="replace"), number


def _number(value: dict[int, bytes]) -> float | None:
    tensor = dict(_fields(value.get(_TENSOR, b"")))
    form = "<f" if _SIMPLE_VALUE in value else _FORMATS.get(tensor.get(_DTYPE, b""))
    places = (
        value.get(_SIMPLE_VALUE),
        *(tensor.get(key) for key in (_CONTENT, _FLOAT_VALUES, _DOUBLE_VALUES)),
    )
    data = next(filter(None, places), b"")
    if form is None or len(data) != struct.calcsize(form):
        return None
    number = float(struct.unpack(form, data)[0])
    return float(f"{number:.7g}") if form == "<f" else number  # So that 0.1 comes back as 0.1.


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(data):
        key, start = _varint(data, position)
        if key & 7 == 0:
            position = _varint(data, start)[1]
        elif key & 7 == 2:
            size, start = _varint(data, start)
            position = start + size
        else:
            position = start + (8 if key & 7 == 1 else 4)
        yield key >> 3, data[start:position]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 0x80:
        value, shift, position = value | (data[position] & 0x7F) << shift, shift + 7, position + 1
    return value | data[position] << shift, position + 1

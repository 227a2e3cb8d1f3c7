"""Reads scalars from TensorBoard's event files.

The files are parsed here because the libraries that read them bring gRPC or numpy, and only a few
protobuf fields are needed. A file is a sequence of records, each of which holds one `Event`
message.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

# The protobuf field numbers in an Event, in a Summary.Value and in a TensorProto.
_WALL_TIME, _SUMMARY = 1, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOAT_VALUES, _DOUBLE_VALUES = 1, 4, 5, 6
_FORMATS: Final = {b"\x01": "<f", b"\x02": "<d", b"\x03": "<i", b"\x09": "<q"}
"""The `struct` format for each tensor type: float, double, int32 and int64."""


def read_scalars(root: Path, names: list[str]) -> Iterator[tuple[str, float]]:
    """Yield the values of each name, in the order of their times.

    A name matches a tag, or a folder and a tag such as `test/loss`. If neither matches, it matches
    every tag that starts with it.
    """
    found: list[tuple[float, str, str, float]] = []
    for path in sorted(root.rglob("*tfevents*")):
        folder = path.parent.relative_to(root).as_posix()
        # The writer may be in the middle of a record.
        with suppress(IndexError, struct.error, IsADirectoryError):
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
    """Yield the time, the tag and the value of each scalar in one file."""
    with path.open("rb") as stream:
        # A record is an 8-byte length, a 4-byte checksum, the data and another checksum.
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
    # A 32-bit float has 7 digits. Rounding to them gives 0.1 back as 0.1.
    return float(f"{number:.7g}") if form == "<f" else number


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the raw bytes of each field of a protobuf message."""
    position = 0
    while position < len(data):
        key, start = _varint(data, position)
        # The low three bits are the wire type: 0 is a varint, 2 has a length, 1 is 64 bits and 5 is
        # 32 bits.
        if key & 7 == 0:
            position = _varint(data, start)[1]
        elif key & 7 == 2:
            size, start = _varint(data, start)
            position = start + size
        else:
            position = start + (8 if key & 7 == 1 else 4)
        yield key >> 3, data[start:position]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Decode the varint at `position`. Returns its value and the position after it."""
    value = shift = 0
    while data[position] & 0x80:
        value, shift, position = value | (data[position] & 0x7F) << shift, shift + 7, position + 1
    return value | data[position] << shift, position + 1

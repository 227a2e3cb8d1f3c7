"""The base of every request's body, which keeps its cost within bounds.

A JSON value of two bytes becomes an object of sixty or more, and the parser holds Python's lock
until it is done, even in a thread. So the values are counted as the body arrives, and one with too
many is never parsed.
"""

from typing import Any, Final

from pydantic import BaseModel, ConfigDict, create_model, model_validator
from starlette.exceptions import HTTPException

from refloat.common import limits
from refloat.common.model import Json
from refloat.protocol.commands import check_entries
from refloat.protocol.events import Event, Message

BODY_BYTES: Final = 64 * limits.MIB
BODY_VALUES: Final = limits.DOCUMENT_VALUES


def too_large(most: int) -> HTTPException:
    size = f"{most // limits.MIB} MiB" if most >= limits.MIB else f"{most // limits.KIB} KiB"
    return HTTPException(413, f"a request may have {size}")


NEVER_THE_CALLERS: Final = frozenset(
    [*Event.model_fields, "command_id", "traceparent", "project", "principals", "is_verified"]
)
"""The fields of a message that come from the route, its headers, its token or the scheduler."""


class Body(BaseModel):
    """The base of the model of every request's body."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _check_entries(cls, fields: Json) -> Json:
        if isinstance(fields, dict):
            check_entries(fields)
            if "project" in fields:
                raise ValueError("give the project in the address, as ?project=NAME")
        return fields


def body_of(message: type[Message], *, without: tuple[str, ...] = ()) -> type[BaseModel]:
    """A base class for a request's body, which has the fields that a caller may set in `message`.

    It never has `local`, which describes files that only a Python client can read.
    """
    left_out = {*NEVER_THE_CALLERS, "local", *without}
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in message.model_fields.items()
        if name not in left_out
    }
    return create_model(f"{message.__name__}Body", __base__=Body, **fields)


class BodyMeter:
    """Counts the bytes and the JSON values of one body, from its pieces."""

    def __init__(self, most: int = BODY_BYTES) -> None:
        self._most = most
        self.values = 0
        """The commas and opening brackets outside strings, of which each value has about one."""
        self._bytes = 0
        self._is_in_string = False
        self._backslash = b""
        """A backslash at the end of the last piece, which escapes the start of the next."""

    def add(self, piece: bytes) -> None:
        """Raises HTTPException once the body is too large."""
        self._bytes += len(piece)
        if self._bytes > self._most:
            raise too_large(self._most)
        text = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside = b"".join(parts[self._is_in_string :: 2])
        self._is_in_string ^= len(parts) % 2 == 0
        self.values += sum(map(outside.count, (b",", b"[", b"{")))
        if self.values > BODY_VALUES:
            fix = "Pass large data as a `path` parameter."
            raise HTTPException(413, f"a request may have {BODY_VALUES:,} JSON values. {fix}")

"""Keeps the cost of a request's body within bounds.

A JSON value of two bytes becomes an object of sixty or more, and the parser holds Python's lock
until it is done, even in a thread. So the values are counted as the body arrives, and one with too
many is never parsed.
"""

from typing import Final

from pydantic import BaseModel, ConfigDict, model_validator
from starlette.exceptions import HTTPException

from refloat.common import limits
from refloat.common.model import Json
from refloat.protocol.commands import check_entries

BODY_BYTES: Final = 64 * limits.MIB
BODY_VALUES: Final = limits.DOCUMENT_VALUES
TOO_LARGE: Final = f"a request may have {BODY_BYTES // limits.MIB} MiB"


class Body(BaseModel):
    """The base of the model of every request's body."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _check_entries(cls, fields: Json) -> Json:
        if isinstance(fields, dict):
            check_entries(fields)
        return fields


class BodyMeter:
    """Counts the bytes and the JSON values of one body, from its pieces."""

    def __init__(self) -> None:
        self.values = 0
        """The commas and opening brackets outside strings, of which each value has about one."""
        self._bytes = 0
        self._is_in_string = False
        self._backslash = b""
        """A backslash at the end of the last piece, which escapes the start of the next."""

    def add(self, piece: bytes) -> None:
        """Raises HTTPException once the body is too large."""
        self._bytes += len(piece)
        if self._bytes > BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
        text = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside = b"".join(parts[self._is_in_string :: 2])
        self._is_in_string ^= len(parts) % 2 == 0
        self.values += sum(map(outside.count, (b",", b"[", b"{")))
        if self.values > BODY_VALUES:
            fix = "Pass large data as a `path` parameter."
            raise HTTPException(413, f"a request may have {BODY_VALUES:,} JSON values. {fix}")

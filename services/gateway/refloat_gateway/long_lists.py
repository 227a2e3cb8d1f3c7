"""Sends a JSON document that ends in a long list, without holding up other requests."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import Final

from pydantic_core import to_json
from starlette.responses import StreamingResponse

from refloat.common.model import Json

_ITEMS_AT_ONCE: Final = 100


def with_long_list(document: Json, items: Iterable[Json]) -> StreamingResponse:
    """The last value in `document` must be an empty list, into which `items` go.

    They are serialised a few at a time. A thread would not help, because the serialiser keeps
    Python's lock.
    """

    async def pieces() -> AsyncIterator[bytes]:
        before, _, after = to_json(document).rpartition(b"[]")
        yield before + b"["
        remaining, comma = iter(items), b""
        while some := list(islice(remaining, _ITEMS_AT_ONCE)):
            yield comma + to_json(some)[1:-1]
            comma = b","
            await asyncio.sleep(0)
        yield b"]" + after

    return StreamingResponse(pieces(), media_type="application/json")

"""Keeps a proxy from giving up on a request whose answer takes minutes.

nginx waits for 60 seconds by default. So once an answer is late, the response begins with the
status 200, and has a space every few seconds. Its JSON follows, which may then be an error's.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any, Final

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from refloat.common.model import Json
from refloat_gateway.errors import EXPECTED, error_response

UNBUFFERED: Final = {"X-Accel-Buffering": "no"}
"""The header that keeps nginx from buffering a stream."""
PATIENCE: Final = 10
_under_way: Final[set[asyncio.Task[Json]]] = set()


async def patiently(request: Request, work: Coroutine[Any, Any, Json]) -> Response:
    """The work goes on if the caller leaves, as it does in a route that only awaits it."""
    _under_way.add(task := asyncio.create_task(work))
    task.add_done_callback(_forget)
    if (await asyncio.wait([task], timeout=PATIENCE))[0]:
        return Response(to_json(task.result()), media_type="application/json")

    async def pieces() -> AsyncIterator[bytes]:
        while not task.done():
            yield b" "
            await asyncio.wait([task], timeout=PATIENCE)
        try:
            yield to_json(task.result())
        except EXPECTED as error:
            yield bytes(error_response(request, error).body)

    return StreamingResponse(pieces(), media_type="application/json", headers=UNBUFFERED)


def _forget(task: asyncio.Task[Json]) -> None:
    _under_way.discard(task)
    if not task.cancelled():
        task.exception()  # If the caller has left, nobody else looks at it, and asyncio complains.

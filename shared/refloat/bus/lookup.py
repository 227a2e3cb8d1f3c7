"""Tells a message that a stream does not have from a stream that is not there."""

from collections.abc import Awaitable

from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError


async def if_found(request: Awaitable[RawStreamMsg]) -> RawStreamMsg | None:
    """The message that was asked for, or None if the stream is there and does not have it."""
    try:
        return await request
    except NotFoundError as error:
        if "stream not found" in (error.description or ""):
            raise
        return None

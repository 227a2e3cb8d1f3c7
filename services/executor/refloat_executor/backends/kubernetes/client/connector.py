"""An aiohttp connector that leaves no socket open when it is closed.

When a request is cancelled or a WebSocket ends, aiohttp begins a clean TLS shutdown and forgets the
connection. That shutdown waits for the server, so it can outlive an executor that is exiting.
"""

import asyncio
from typing import Any

import aiohttp
from aiohttp.connector import Connection


class Connector(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._transports: dict[asyncio.Future[None], asyncio.Transport] = {}
        """The connections that are not closed yet, by the future that says when they are."""

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        closed = None if connection.protocol is None else connection.protocol.closed
        if closed and connection.transport and closed not in self._transports:
            self._transports[closed] = connection.transport
            closed.add_done_callback(self._forget)
        return connection

    async def abort_all(self) -> None:
        """Close every connection at once, without waiting for the server."""
        for transport in list(self._transports.values()):
            transport.abort()
        if self._transports:
            await asyncio.wait(self._transports, timeout=1)

    def _forget(self, closed: asyncio.Future[None]) -> None:
        del self._transports[closed]
        if not closed.cancelled():
            closed.exception()  # The request that used the connection has reported it.

"""Serves an ASGI app with uvicorn, as one task among others in a service's event loop.

The gateway and the health endpoints both use it. Import it only where something is served, so that
other commands do not pay for loading the HTTP libraries.
"""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket, or raise OSError. If uvicorn cannot bind, it exits the process."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


async def serve_http(
    app: ASGIApp,
    listener: socket.socket,
    *,
    until: asyncio.Event,
    shutdown_timeout: int,
    tls: ssl.SSLContext | None = None,
) -> None:
    """Serve `app` until the event is set, and then close `listener`.

    Requests that are under way by then get `shutdown_timeout` seconds to finish.
    """
    config = uvicorn.Config(
        app,
        ssl_context_factory=(lambda *_: tls) if tls else None,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        date_header=False,  # Only uvicorn's own main loop would keep the date current.
        timeout_graceful_shutdown=shutdown_timeout,
    )
    await _Server(config, until).serve([listener])


class _Server(uvicorn.Server):
    """Overrides two undocumented methods, for which uvicorn has no option.

    So pyproject.toml pins uvicorn's minor version, and test_http.py checks both overrides.
    """

    def __init__(self, config: uvicorn.Config, until: asyncio.Event) -> None:
        super().__init__(config)
        self._until = until

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command, which stops its services in order."""
        yield

    async def main_loop(self) -> None:
        """Wait without polling.

        Uvicorn's own loop wakes ten times a second, which would be much of an idle service's CPU.
        """
        await self._until.wait()

"""The gateway as a service: connects the HTTP app to the bus, and serves it.

Once it listens, it writes its address and token to the home folder, where commands find them.
"""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress

import structlog

from refloat.client.asynchronous import client_on_bus
from refloat.client.bus_reader import BusReader
from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.service.base import Service
from refloat.service.http import listen, serve_http
from refloat_gateway import token_file
from refloat_gateway.app import create_app
from refloat_gateway.context import Context, RunAttempts

log = structlog.get_logger()


class Gateway(Service):
    name = "gateway"

    def __init__(
        self,
        settings: Settings,
        run_attempts: RunAttempts | None = None,
        may_fire: Callable[[], bool] = lambda: True,
    ) -> None:
        super().__init__(settings)
        self._run_attempts, self._may_fire = run_attempts, may_fire
        self.token = settings.http_token or token_file.load_or_create_token(settings.home)

    async def started(self) -> None:
        settings = self.settings
        listener = self._listen()
        host, port = listener.getsockname()[:2]
        self.url = f"http://{_host_in_url(host)}:{port}"
        closing = asyncio.Event()
        reader = BusReader(self.bus, closing)
        client = client_on_bus(self.bus, settings, reader)
        self._context = Context(
            settings, self.bus, client, reader, self._run_attempts, closing, self._may_fire
        )
        app = create_app(self.token, [host, *settings.http_names.replace(",", " ").split()])
        app.state.context = self._context
        self._serving = self.spawn_critical(
            serve_http(app, listener, until=self._context.closing, shutdown_timeout=3)
        )
        with suppress(OSError):  # In a container the home may be read-only.
            token_file.write_address(settings.home, self.url, self.token)
        log.info(
            "listening",
            url=self.url,
            token_in=None if settings.http_token else str(token_file.token_file(settings.home)),
        )

    async def stopping(self) -> None:
        self._context.closing.set()  # It ends the event streams as well as the server.
        await asyncio.wait([self._serving], timeout=5)

    def _listen(self) -> socket.socket:
        """If the default port is taken, use any free one. A port that the user set must be free."""
        host, port = self.settings.http_host, self.settings.http_port
        try:
            return listen(host, port)
        except OSError as error:
            is_default_port = "http_port" not in self.settings.model_fields_set
            if is_default_port and error.errno == errno.EADDRINUSE:
                return listen(host, 0)
            message = f"cannot listen on {host}:{port}: {error.strerror}. Check REFLOAT_HTTP_PORT."
            raise Refused("invalid", message) from None


def _host_in_url(host: str) -> str:
    """A wildcard address cannot be connected to, and an IPv6 address needs brackets."""
    if host in ("0.0.0.0", "::"):
        return "127.0.0.1"
    return f"[{host}]" if ":" in host else host

"""The gateway as a service."""

import asyncio
import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
import uvicorn

from refloat.client.asynchronous import Client
from refloat.common.errors import Refused
from refloat.config.settings import Settings
from refloat.service.base import Service
from refloat_gateway import token_file
from refloat_gateway.app import create_app
from refloat_gateway.context import Context, OwnRun
from refloat_gateway.run_cache import RunCache

log = structlog.get_logger()


class _Server(uvicorn.Server):
    closing: asyncio.Event

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are the command's, which stops its services in order.

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, which is much of what idling costs."""
        await self.on_tick(0)
        await self.closing.wait()


class Gateway(Service):
    name = "gateway"

    def __init__(self, settings: Settings, own_run: OwnRun | None = None) -> None:
        super().__init__(settings)
        self._own_run = own_run
        self.token = settings.http_token or token_file.own_token(settings.home)

    async def started(self) -> None:
        settings, listener = self.settings, self._listen()
        host, port = listener.getsockname()[:2]
        shown = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{port}"
        client = Client(settings.nats_url, prefix=settings.prefix)
        client._bus = self.bus
        self._context = Context(settings, self.bus, client, RunCache(self.bus), self._own_run)
        app = create_app(self.token, [host, *settings.http_names.replace(",", " ").split()])
        app.state.context = self._context
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            date_header=False,
            timeout_graceful_shutdown=3,
        )
        http = _Server(config)
        http.closing = self._context.closing
        self._serving = self.spawn_critical(http.serve([listener]))
        with suppress(OSError):  # In a container the home may be read-only.
            token_file.publish(settings.home, self.url, self.token)
        log.info(
            "listening",
            url=self.url,
            token_in=None if settings.http_token else str(token_file.token_file(settings.home)),
        )

    async def stopping(self) -> None:
        self._context.closing.set()
        await asyncio.wait([self._serving], timeout=5)

    def _listen(self) -> socket.socket:
        """If the usual port is taken, any will do, unless it was asked for."""
        host, port = self.settings.http_host, self.settings.http_port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            if (
                "http_port" not in self.settings.model_fields_set
                and error.errno == errno.EADDRINUSE
            ):
                return socket.create_server((host, 0), family=family)
            message = f"cannot listen on {host}:{port}: {error.strerror}. Check REFLOAT_HTTP_PORT."
            raise Refused("invalid", message) from None

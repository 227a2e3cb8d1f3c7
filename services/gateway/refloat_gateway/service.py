"""The gateway as a service: connects the HTTP app to the bus, and serves it.

Once it listens, it writes its address and token to the home folder, where commands find them.
"""

import asyncio
import errno
import hmac
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import structlog

from refloat.bus.access import Access
from refloat.bus.catalog_copy import CatalogCopy
from refloat.bus.claims import Claims
from refloat.client.bus_reader import BusReader
from refloat.common import aio
from refloat.common.errors import RefloatError, Refused
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.service.base import Service
from refloat.service.http import listen, serve_http
from refloat_gateway import token_file
from refloat_gateway.app import create_app
from refloat_gateway.auth.callers import Callers
from refloat_gateway.auth.people import People
from refloat_gateway.context import HasExecutor, RunAttempts, Shared

log = structlog.get_logger()

_LONGEST_WARMING: Final = 10
"""Seconds for which it puts off being ready, while another replica may serve, to read the index."""


class Gateway(Service):
    name = "gateway"

    def __init__(
        self,
        settings: Settings,
        run_attempts: RunAttempts | None = None,
        may_fire: Callable[[], bool] = lambda: True,
        has_executor: HasExecutor | None = None,
    ) -> None:
        super().__init__(settings)
        self._run_attempts, self._may_fire = run_attempts, may_fire
        self._has_executor = has_executor
        self._config, self._tls = OperatorFile(settings), _tls_context(settings)
        self._closing = asyncio.Event()
        self.token = settings.http_token or token_file.load_or_create_token(settings.home)

    async def started(self) -> None:
        settings = self.settings
        bus, config, closing = self.bus, self._config, self._closing
        # It takes both to know this key, so what it signs helps nobody to guess a weak token.
        key = hmac.new(await Claims(bus).hash_key(), self.token.encode(), "sha256").hexdigest()
        listener = self._listen()
        host, port = listener.getsockname()[:2]
        self.url = f"{'https' if self._tls else 'http'}://{_host_in_url(host)}:{port}"
        names = [host, *settings.http_names.replace(",", " ").split()]
        app, reader = create_app(names, settings.dashboard_url), BusReader(bus, closing)
        app.state.shared = Shared(
            settings,
            config,
            bus,
            reader,
            CatalogCopy(bus),
            self._run_attempts,
            closing,
            self._may_fire,
            self._has_executor,
        )
        self._warming = asyncio.create_task(_read_index(reader))
        await asyncio.wait([self._warming], timeout=_LONGEST_WARMING)
        app.state.callers = Callers(self.token, key, Access(bus), config)
        app.state.people = people = People(key, Access(bus), config, settings.oidc_secret)
        self.supervise("the following of people's groups", people.keep_up_to_date)
        self._serving = self.spawn_critical(
            serve_http(app, listener, until=closing, shutdown_timeout=3, tls=self._tls)
        )
        with suppress(OSError):  # In a container the home may be read-only.
            token_file.write_address(settings.home, self.url, self.token)
        log.info(
            "listening",
            url=self.url,
            token_in=None if settings.http_token else str(token_file.token_file(settings.home)),
        )

    async def stopping(self) -> None:
        self._closing.set()  # It ends the event streams as well as the server.
        await aio.cancel_and_wait(self._warming)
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


async def _read_index(reader: BusReader) -> None:
    """That takes seconds for a large index, and the first page should not have to wait."""
    with suppress(RefloatError):  # The first request reads it then.
        await reader.every_row()


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.http_cert or settings.http_key):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With a password given, OpenSSL does not wait for one at the terminal.
        context.load_cert_chain(settings.http_cert or "", settings.http_key, password="")
    except OSError as error:
        what = "a PEM certificate and its key, without a password"
        message = f"REFLOAT_HTTP_CERT and REFLOAT_HTTP_KEY must be {what}: {error}"
        raise Refused("invalid", message) from None
    return context


def _host_in_url(host: str) -> str:
    """A wildcard address cannot be connected to, and an IPv6 address needs brackets."""
    if host in ("0.0.0.0", "::"):
        return "127.0.0.1"
    return f"[{host}]" if ":" in host else host

"""Connects to NATS: the options, credentials and TLS, and the errors to show when that fails.

Clients call `connect`. Services connect through FastStream, with the other functions here.
"""

import asyncio
import re
import ssl
from contextlib import suppress
from typing import Any, Final

from nats.aio.client import Client as Nats

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.denials import FIX, Denials
from refloat.bus.permissions import OWN_INFO
from refloat.bus.stored_format import check_format, stored_format
from refloat.bus.topology import Topology
from refloat.common import aio, limits
from refloat.common.errors import Refused, Unreachable
from refloat.config.settings import Settings

CONNECTION_OPTIONS: Final[dict[str, Any]] = {
    "max_reconnect_attempts": -1,  # Never give up.
    "reconnect_time_wait": 0.2,
    "ping_interval": 5,
    "drain_timeout": 2,
    "pending_size": 32 * limits.MIB,
}
_CHECK_CREDENTIALS: Final = "Check REFLOAT_NATS_TOKEN or REFLOAT_NATS_CREDS."


def credentials(settings: Settings) -> tuple[str | None, str | None]:
    """Return the token and the creds file's path. Credentials in the URL override both."""
    if "@" in (settings.nats_url or ""):
        return None, None
    return settings.nats_token, str(settings.nats_creds) if settings.nats_creds else None


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """None unless a CA or a certificate is set. With a context, the server must offer TLS."""
    if not (settings.nats_ca or settings.nats_cert):
        return None
    try:
        context = ssl.create_default_context(cafile=settings.nats_ca)
        if settings.nats_cert:
            context.load_cert_chain(settings.nats_cert, settings.nats_key)
    except OSError as error:
        message = f"REFLOAT_NATS_CA, _CERT or _KEY is not a PEM file of its kind: {error}"
        raise Refused("invalid", message) from None
    return context


def cannot_connect(url: str, error: BaseException | None) -> Unreachable:
    """The error to show for a failed connection, with the setting to check."""
    reason = str(error).removeprefix("nats: ") or "no answer"
    fix = "Check REFLOAT_NATS_URL, or unset it to have Refloat start its own server."
    if is_about_credentials(error):
        fix = _CHECK_CREDENTIALS
    elif isinstance(error, ssl.SSLError):
        fix = "Check REFLOAT_NATS_CA, and the host's name in REFLOAT_NATS_URL."
    return Unreachable(f"cannot connect to NATS at {redact(url)}: {reason}. {fix}")


def no_answer(bus: Bus, error: BaseException) -> Unreachable:
    """The error to show for a failed call.

    If the server has closed the connection, the call's error does not say why, but nats-py knows.
    """
    if bus.nc.is_closed and is_about_credentials(bus.nc.last_error):
        return Unreachable(f"NATS no longer takes these credentials. {_CHECK_CREDENTIALS}")
    silent = f"the bus does not answer ({str(error) or 'timeout'})"
    return Unreachable(not_permitted(bus) or silent)


def not_permitted(bus: Bus) -> str | None:
    """Say what the server has refused this connection, which is why a call gets no answer."""
    refused = [str(each) for each in bus.denials.refused if each.subject != OWN_INFO]
    return (
        f"NATS does not permit this user to {' or '.join(refused[-3:])}. {FIX}" if refused else None
    )


def is_about_credentials(error: BaseException | None) -> bool:
    return "authorization" in str(error).lower()


def servers(url: str) -> list[str]:
    return [server.strip() for server in url.split(",")]


def redact(url: str) -> str:
    """Remove the credentials from a URL, or from a comma-separated list of URLs."""
    return re.sub(r"[^/@,]+@", "", url)


async def connect(settings: Settings, *, migrating: bool = False) -> Bus:
    """Connect for a client. Unlike a service, a client does not wait for a server to come up.

    Raises Refused if the installation stores another format, unless the caller is `migrating` it.
    """
    nc = Nats()
    url = settings.nats_url or ""
    token, creds = credentials(settings)
    # With unlimited reconnects, nats-py would also retry the first connection for ever. So count
    # its errors, and give up after as many as there are servers.
    errors: asyncio.Queue[Exception] = asyncio.Queue(len(servers(url)))
    failed = asyncio.get_running_loop().create_future()

    denials = Denials(topology := Topology(settings.prefix), "user")

    async def on_error(error: Exception) -> None:
        denials.note(error)
        if not errors.full():
            errors.put_nowait(error)
        if errors.full() and not failed.done():
            failed.set_result(error)

    connecting = asyncio.create_task(
        nc.connect(
            servers(url),
            error_cb=on_error,
            tls=tls_context(settings),
            token=token,
            user_credentials=creds,
            **CONNECTION_OPTIONS,
        )
    )
    try:
        await asyncio.wait([connecting, failed], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await aio.cancel_and_wait(connecting)
    if nc.is_connected:
        bus = await Bus.open(nc, topology, denials)
        try:
            with suppress(*BUS_ERRORS):  # The first real call says more about what is wrong.
                check_format(None if migrating else await stored_format(bus))
        except BaseException:
            await nc.close()
            raise
        return bus
    error = failed.result() if failed.done() else connecting.exception()
    with suppress(Exception):
        await nc.close()
    raise cannot_connect(url, error)

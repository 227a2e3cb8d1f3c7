"""Signs a terminal in and out. The person proves who they are in a browser, on any machine.

The terminal makes a secret, and shows a code that is a digest of it. The person confirms that code
in the dashboard, and the gateway then gives a session to whoever has the secret.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Final

from pydantic_core import from_json, to_json

from refloat.client.http_connection import HttpConnection
from refloat.common.errors import Refused, Unreachable
from refloat.config.teams import is_safe_for_secrets
from refloat.protocol.access import terminal_code

_POLL_INTERVAL: Final = 1
_MINUTES: Final = 10


async def sign_in(url: str, show: Callable[[str, str], None]) -> str:
    """Return a session's token. `show` is called with the link to open, and the code to compare."""
    if not is_safe_for_secrets(url):
        raise Refused("invalid", f"{url} would send your token unencrypted. Use https://.")
    connection, secret = HttpConnection(url, None, None), secrets.token_hex(32)
    try:
        try:
            has_provider = from_json(await connection.call("GET", "auth", again=False))["oidc"]
        except (Refused, ValueError, LookupError, TypeError):
            raise Unreachable(f"{url} is not a gateway. Check the address.") from None
        if not has_provider:
            fix = f"Set REFLOAT_URL={url} and REFLOAT_TOKEN instead."
            raise Refused("invalid", f"{url} has no provider to sign in with. {fix}")
        show(f"{url}/#/login?code={terminal_code(secret)}", terminal_code(secret))
        deadline, asking = time.monotonic() + 60 * _MINUTES, to_json({"secret": secret})
        while time.monotonic() < deadline:
            if token := from_json(await connection.call("POST", "auth/terminal", asking)):
                return str(token)
            await asyncio.sleep(_POLL_INTERVAL)
        raise Refused(
            "unauthorized", f"nobody confirmed the code in {_MINUTES} minutes. Try again."
        )
    finally:
        await connection.close()


async def sign_out(url: str, token: str) -> None:
    connection = HttpConnection(url, token, None)
    try:
        await connection.call("POST", "auth/sign-out", again=False)
    except Refused as error:
        if error.code != "unauthorized":  # Then the session has ended already.
            raise
    finally:
        await connection.close()

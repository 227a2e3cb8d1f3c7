"""Decides which requests may reach the routes, by their Host, Origin, size and token.

Whoever has the token can run code, so every API route needs it, except KFP's health check. The
dashboard's own files hold no data, and need none. Every response also gets the browser's security
headers here.
"""

import hashlib
import hmac
import time
from typing import Final
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refloat_gateway.bodies import BODY_BYTES, TOO_LARGE, BodyMeter
from refloat_gateway.errors import error_body

_TICKET_SECONDS: Final = 120
_LOOPBACK: Final = ("localhost", "127.0.0.1", "::1")
_PATHS_WITHOUT_TOKEN: Final = ("/apis/v2beta1/healthz",)
_SECURITY_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def ticket(token: str, target: str, expires: int | None = None) -> str:
    """A signed permission to GET the one address `target`, for a short while.

    A link cannot carry an Authorization header, so it has a ticket in its query in place of the
    token. The ticket is its expiry time and an HMAC of that time, the path and the query.
    """
    expires = int(time.time()) + _TICKET_SECONDS if expires is None else expires
    path, _, query = target.partition("?")
    signed = f"{expires} {path}?{urlencode(sorted(parse_qsl(query)))}".encode(errors="replace")
    return f"{expires}.{hmac.new(token.encode(), signed, hashlib.sha256).hexdigest()}"


class Guard:
    """ASGI middleware that makes the checks."""

    def __init__(self, app: ASGIApp, token: str, names: list[str]) -> None:
        self._app = app
        self._token = token
        self._names = {*_LOOPBACK, *map(str.lower, names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        meter = BodyMeter()

        async def receive_within_limit() -> Message:
            """Count the body as it arrives, because a chunked one has no Content-Length."""
            message = await receive()
            meter.add(message.get("body", b""))
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        if refusal := self._refusal(scope):
            status, code, reason = refusal
            challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            response = JSONResponse(error_body(scope["path"], code, reason), status, challenge)
            await response(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive_within_limit, send_with_headers)

    def _refusal(self, scope: Scope) -> tuple[int, str, str] | None:
        """The status, code and message with which to refuse a request, or None to let it in."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        length = headers.get("content-length", "0")
        try:
            name = urlsplit(f"//{host}").hostname
            origin = urlsplit(headers.get("origin", f"//{host}")).netloc
        except ValueError:
            name, origin = None, ""
        # This stops DNS rebinding, where another site points its own host name at this machine.
        if name not in self._names and "*" not in self._names:
            return (
                403,
                "forbidden",
                "this host name is not known here. Add it to REFLOAT_HTTP_NAMES.",
            )
        if origin.lower() != host:
            return 403, "forbidden", "a page of another origin may not use Refloat"
        # The digits are cut, here and below, because `int` raises for a very long number.
        if length.isdigit() and int(length[:20]) > BODY_BYTES:
            return 413, "too_large", TOO_LARGE
        if (
            scope["path"].startswith("/api")  # Both /api/v1 and KFP's /apis.
            and scope["path"] not in _PATHS_WITHOUT_TOKEN
            and not self._is_authorised(scope, headers)
        ):
            fix = "Send `Authorization: Bearer <token>`; kfp.Client takes it as existing_token."
            return 401, "unauthorized", f"the token is missing or wrong. {fix}"
        return None

    def _is_authorised(self, scope: Scope, headers: Headers) -> bool:
        """Whether the request has the token, or is a GET with a valid ticket for its address."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().encode(), self._token.encode()
        ):
            return True
        query = parse_qsl(scope["query_string"].decode("latin-1"))
        presented = dict(query).get("ticket", "")
        expires = presented.partition(".")[0]
        if (
            scope["method"] != "GET"
            or not (expires.isascii() and expires.isdigit())
            or int(expires[:20]) < time.time()
        ):
            return False
        rest = urlencode([pair for pair in query if pair[0] != "ticket"])
        wanted = ticket(self._token, f"{scope['path']}?{rest}", int(expires[:20]))
        return hmac.compare_digest(presented.encode(), wanted.encode())

"""Who may ask: checks the Host, the Origin, the size of the body and the token."""

import hashlib
import hmac
import time
from typing import Final
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refloat.common import limits
from refloat_gateway.errors import error_body

BODY_BYTES: Final = 64 * limits.MIB
_TICKET_SECONDS: Final = 120
_LOOPBACK: Final = ("localhost", "127.0.0.1", "::1")
_OPEN: Final = ("/apis/v2beta1/healthz",)
_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_TOO_LARGE: Final = f"a request may have {BODY_BYTES // limits.MIB} MiB"


def ticket(token: str, target: str, expires: int | None = None) -> str:
    """Leave to GET one address for a short while, for a link, which cannot carry a header."""
    expires = int(time.time()) + _TICKET_SECONDS if expires is None else expires
    path, _, query = target.partition("?")
    signed = f"{expires} {path}?{urlencode(sorted(parse_qsl(query)))}".encode(errors="replace")
    return f"{expires}.{hmac.new(token.encode(), signed, hashlib.sha256).hexdigest()}"


class Guard:
    def __init__(self, app: ASGIApp, token: str, names: list[str]) -> None:
        self._app, self._token, self._names = app, token, {*_LOOPBACK, *map(str.lower, names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if objection := self._objection(scope):
            status, code, reason = objection
            challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            await JSONResponse(error_body(scope["path"], code, reason), status, challenge)(
                scope, receive, marked
            )
        else:
            await self._app(scope, limited, marked)

    def _objection(self, scope: Scope) -> tuple[int, str, str] | None:
        headers = Headers(scope=scope)
        host, length = headers.get("host", "").lower(), headers.get("content-length", "0")
        try:
            name, origin = (
                urlsplit(f"//{host}").hostname,
                urlsplit(headers.get("origin", f"//{host}")).netloc,
            )
        except ValueError:
            name, origin = None, ""
        # A page elsewhere can point a name of its own at this machine.
        if name not in self._names and "*" not in self._names:
            return (
                403,
                "forbidden",
                "this host name is not known here. Add it to REFLOAT_HTTP_NAMES.",
            )
        if origin.lower() != host:
            return 403, "forbidden", "a page of another origin may not use Refloat"
        if length.isdigit() and int(length[:20]) > BODY_BYTES:
            return 413, "too_large", _TOO_LARGE
        if (
            scope["path"].startswith("/api")
            and scope["path"] not in _OPEN
            and not self._is_known(scope, headers)
        ):
            fix = "Send `Authorization: Bearer <token>`; kfp.Client takes it as existing_token."
            return 401, "unauthorized", f"the token is missing or wrong. {fix}"
        return None

    def _is_known(self, scope: Scope, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().encode(), self._token.encode()
        ):
            return True
        query = parse_qsl(scope["query_string"].decode("latin-1"))
        shown = dict(query).get("ticket", "")
        expires = shown.partition(".")[0]
        if (
            scope["method"] != "GET"
            or not (expires.isascii() and expires.isdigit())
            or int(expires[:20]) < time.time()
        ):
            return False
        rest = urlencode([pair for pair in query if pair[0] != "ticket"])
        wanted = ticket(self._token, f"{scope['path']}?{rest}", int(expires[:20]))
        return hmac.compare_digest(shown.encode(), wanted.encode())

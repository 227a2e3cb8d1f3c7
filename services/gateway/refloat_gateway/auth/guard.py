"""Decides which requests may reach the routes, by their Host, Origin, size and token.

Every API route needs a token, except those by which one gets a token. The dashboard's own files
hold no data, and need none. Every response also gets the browser's security headers here, and a
long one is cut off once its caller may no longer have it.
"""

import time
from contextlib import suppress
from typing import Final
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refloat.bus.connection import BUS_ERRORS
from refloat.common import limits
from refloat.common.errors import Refused
from refloat_gateway.auth.callers import Callers
from refloat_gateway.bodies import BODY_BYTES, BodyMeter, too_large
from refloat_gateway.errors import error_response

OPEN_PATHS: Final = (
    "/api/v1/auth", "/api/v1/auth/start", "/api/v1/auth/finish", "/api/v1/auth/terminal",
    "/apis/v2beta1/healthz",
)  # fmt: skip
_OPEN_BODY_BYTES: Final = 32 * limits.KIB
_LOOPBACK: Final = ("localhost", "127.0.0.1", "::1")
_CHECK_INTERVAL: Final = 0.05
"""For how many seconds a check covers what a response sends. An idle stream sends every two."""
_SECURITY_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; "
        "form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_SANDBOX_PATH: Final = "/dashboard/outputs/sandbox.html"
_SANDBOX_POLICY: Final = (
    "sandbox allow-scripts; default-src data: blob: 'unsafe-inline' 'unsafe-eval'; "
    "form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
)
"""For the page that shows a task's HTML. It has no origin, and can load nothing from any host."""


class _CutOff(Exception):
    """The connection is dropped, so that a download that lacks its end does not seem whole."""


class Guard:
    """ASGI middleware that makes the checks. It leaves the `caller` in the request's state."""

    def __init__(self, app: ASGIApp, names: list[str], public_url: str | None) -> None:
        self._app, self._public = app, urlsplit((public_url or "").lower())
        self._names = {*_LOOPBACK, *map(str.lower, names), *filter(None, [self._public.hostname])}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, is_api = Request(scope), scope["path"].startswith("/api")  # Also KFP's /apis.
        is_open = not is_api or scope["path"] in OPEN_PATHS
        meter = BodyMeter(most := _OPEN_BODY_BYTES if is_open else BODY_BYTES)
        checked_at = time.monotonic()

        async def receive_within_limit() -> Message:
            """Count the body as it arrives, because a chunked one has no Content-Length."""
            message = await receive()
            meter.add(message.get("body", b""))
            is_last = message["type"] == "http.request" and not message.get("more_body")
            is_late = time.monotonic() - checked_at > _CHECK_INTERVAL
            if is_last and is_late and not is_open and scope["method"] != "GET":
                await _identify_again(request)
            return message

        async def send_if_allowed(message: Message) -> None:
            nonlocal checked_at
            if message["type"] == "http.response.start":
                caching = {"Cache-Control": "no-store" if is_api else "no-cache"}
                headers = _SECURITY_HEADERS | caching
                if scope["path"] == _SANDBOX_PATH:
                    headers["Content-Security-Policy"] = _SANDBOX_POLICY
                MutableHeaders(scope=message).update(headers)
                checked_at = time.monotonic()
            elif time.monotonic() - checked_at > _CHECK_INTERVAL:
                if not await _is_still_allowed(request):
                    raise _CutOff
                checked_at = time.monotonic()
            await send(message)

        try:
            self._check_headers(request.headers, most)
            if not is_open:
                callers: Callers = request.app.state.callers
                request.state.caller = await callers.identify(request)
        except (Refused, HTTPException, *BUS_ERRORS) as error:
            await error_response(request, error)(scope, receive, send_if_allowed)
        else:
            with suppress(_CutOff):
                await self._app(scope, receive_within_limit, send_if_allowed)

    def _check_headers(self, headers: Headers, most_bytes: int) -> None:
        host = headers.get("host", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname
            origin = urlsplit(headers.get("origin", f"//{host}")).netloc.lower()
        except ValueError:
            name, origin = None, ""
        # This stops DNS rebinding, where another site points its own host name at this machine.
        if name not in self._names and "*" not in self._names:
            message = "this host name is not known here. Add it to REFLOAT_HTTP_NAMES."
            raise Refused("forbidden", message)
        if origin not in (host, self._public.netloc or host):
            fix = "Behind a proxy, set REFLOAT_DASHBOARD_URL to the address that people use."
            raise Refused("forbidden", f"a page of another origin may not use Refloat. {fix}")
        # The digits are cut, because `int` raises for a very long number.
        if (length := headers.get("content-length", "0")).isdigit() and int(
            length[:20]
        ) > most_bytes:
            raise too_large(most_bytes)


async def _identify_again(request: Request) -> None:
    """A body can be held back for any time. Only an HTTPException gets past FastAPI's reading."""
    callers: Callers = request.app.state.callers
    try:
        identity = await callers.identity_of(request.state.caller.holder)
    except BUS_ERRORS:
        raise HTTPException(503, "the bus does not answer") from None
    if identity is None or not await _is_still_allowed(request):
        raise HTTPException(401, "the token has expired or was revoked")
    request.state.caller.identity = identity


async def _is_still_allowed(request: Request) -> bool:
    """The check is the one that `roles.authorise` has left. In doubt, the answer is no."""
    if (check := getattr(request.state, "check_again", None)) is None:
        return True
    with suppress(Refused, *BUS_ERRORS):
        await check()
        return True
    return False

"""Makes requests to the gateway, and turns all that can go wrong into `Refused` or `Unreachable`.

A proxy may stand in between, so an answer need not be the gateway's. No redirect is followed,
because the token is for this address alone.
"""

import asyncio
import copy
import os
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Final, Self

import httpx2
from pydantic_core import from_json

from refloat.client.sending import Interrupted, Unanswered
from refloat.common.errors import RefloatError, Refused, Unreachable
from refloat.common.problems import Problem

_TIMEOUT: Final = httpx2.Timeout(120, connect=10)
"""The gateway sends something every few seconds, even while an answer takes long."""
_PAUSES: Final = (0.2, 1, 3)
"""Between the tries of a request that is safe to repeat. A gateway restarts in about that time."""
_ERROR_START: Final = b'{"error":{"code"'
_AT_THE_DOOR: Final = ("unauthorized", "forbidden", "too_many")
_SIGN_IN: Final = "Sign in with `refloat login {}`, or set REFLOAT_TOKEN."
_NEW_TOKEN: Final = "Give a valid one in REFLOAT_TOKEN, or unset that to use `refloat login`."


class Misdirected(Unreachable):
    """What answers at the address is not a gateway that can be trusted. Waiting will not help."""


class HttpConnection:
    def __init__(self, url: str, token: str | None, project: str | None) -> None:
        self.url, self.project = url, project
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        try:
            self._client = httpx2.AsyncClient(
                base_url=f"{url}/api/v1/",
                headers=headers,
                timeout=_TIMEOUT,
                trust_env=not url.startswith("http:"),  # HTTP_PROXY would get to read the token.
                limits=httpx2.Limits(max_connections=None),  # Each follower holds one.
            )
        except (OSError, ValueError, httpx2.InvalidURL) as error:
            fix = "Check REFLOAT_URL, SSL_CERT_FILE and HTTPS_PROXY."
            raise Refused("invalid", f"cannot prepare a request to {url}: {error}. {fix}") from None

    def within(self, project: str) -> Self:
        other = copy.copy(self)
        other.project = project
        return other

    async def close(self) -> None:
        await self._client.aclose()

    async def call(
        self, method: str, path: str, body: bytes | None = None, *, again: bool = True, **more: Any
    ) -> bytes:
        """Return an answer's JSON. With `again`, a request that is interrupted is repeated."""
        once = partial(self._read_json, method, path, body, **more)
        return await (_repeating(once) if again else once())

    async def fetch(self, path: str, body: bytes, query: Mapping[str, Any]) -> bytes:
        """Like `call`, for a POST that changes nothing and whose answer is any bytes."""
        return await _repeating(partial(self._read, "POST", path, body, query=query))

    async def change(self, path: str, body: bytes, key: str | None = None, **headers: str) -> bytes:
        """Like `call`, for a request that the gateway applies once however often it is sent."""
        headers["Idempotency-Key"], is_in_doubt = key or uuid.uuid4().hex, False

        async def once() -> bytes:
            nonlocal is_in_doubt
            try:
                return await self._read_json("POST", path, body, headers=headers)
            except Interrupted as error:
                is_in_doubt |= error.was_sent
                raise

        try:
            return await _repeating(once)
        except (Unreachable, Refused) as error:
            # A try that was turned away at the door says nothing of an earlier one.
            is_outcome = isinstance(error, Refused) and error.code not in _AT_THE_DOOR
            if is_in_doubt and not (is_outcome or isinstance(error, Unanswered)):
                raise Unanswered(f"{error} It may have been applied, or may still be.") from None
            if isinstance(error, Interrupted):
                raise Unreachable(f"{error} This changed nothing, and will not.") from None
            raise

    async def _read(self, *request: Any, **more: Any) -> bytes:
        async with aclosing(self.stream(*request, **more)) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def _read_json(self, *request: Any, **more: Any) -> bytes:
        """A slow answer begins with spaces, and with the status 200 even if it is an error."""
        if (answer := await self._read(*request, **more)).isspace():
            raise Interrupted(f"the connection to {self.url} broke off.")
        if (answer := answer.lstrip()).startswith(_ERROR_START):
            raise self.error_in(answer)
        return answer

    async def stream(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """An answer's body as it arrives. Raises Interrupted if it is cut short."""
        given = {**(query or {}), "project": self.project}
        params = {name: value for name, value in given.items() if value is not None}
        try:
            async with self._client.stream(
                method, path, content=body, params=params, headers=headers
            ) as response:
                if not response.is_success:
                    raise self._refusal(response, await response.aread(), len(body or b""))
                async with aclosing(response.aiter_bytes()) as chunks:
                    async for chunk in chunks:
                        yield chunk
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            message = f"cannot connect to {self.url}: {str(error) or 'timeout'}."
            if "CERTIFICATE" in str(error).upper():
                fix = "If your own authority signed it, set SSL_CERT_FILE to that one's PEM file."
                raise Misdirected(f"{message} {fix}") from None
            if "WRONG_VERSION_NUMBER" in str(error):
                raise Misdirected(f"{self.url} does not serve TLS. Check its port.") from None
            fix = "Check the address, and that the gateway is running."
            raise Interrupted(f"{message} {fix}", was_sent=False) from None
        except httpx2.RequestError as error:
            reason = str(error).rstrip(".") or type(error).__name__
            raise Interrupted(f"the connection to {self.url} broke off ({reason}).") from None
        except (UnicodeError, httpx2.InvalidURL):
            raise Refused("invalid", "a name is too long, or is not valid Unicode text.") from None

    def error_in(self, body: bytes) -> RefloatError:
        """The exception for one of the gateway's errors."""
        fields = from_json(body)
        code, message = fields["error"]["code"], fields["error"]["message"]
        if code in ("unreachable", "absent"):
            return (Unanswered if fields["error"]["may_apply"] else Unreachable)(message)
        if code == "unauthorized":
            fix = _NEW_TOKEN if os.environ.get("REFLOAT_TOKEN") else _SIGN_IN.format(self.url)
            message = f"{message.partition('. ')[0].rstrip('.')}. {fix}"
        return Refused(code, message, [Problem(**each) for each in fields["problems"]])

    def _refusal(self, response: httpx2.Response, body: bytes, sent: int) -> RefloatError:
        with suppress(ValueError, LookupError, TypeError):
            return self.error_in(body)
        status = f"{response.status_code} {response.reason_phrase}".strip()
        if response.status_code in (502, 503, 504):
            return Interrupted(f"the proxy at {self.url} cannot reach the gateway ({status}).")
        if response.status_code == 413:
            fix = "Have it allow 64 MiB, which for nginx is `client_max_body_size 64m`."
            return Refused("too_large", f"the proxy at {self.url} refuses {sent:,} bytes. {fix}")
        if response.is_server_error:
            return Unanswered(f"{self.url} has failed ({status}). The gateway's log may say why.")
        if place := response.headers.get("location"):
            status += f" to {place.partition('?')[0]}"
        fix = "Try https://." if self.url.startswith("http:") else "Check the address."
        return Misdirected(f"{self.url} answers {status}, which no gateway does. {fix}")


async def _repeating(request: Callable[[], Awaitable[bytes]]) -> bytes:
    for pause in _PAUSES:
        with suppress(Interrupted):
            return await request()
        await asyncio.sleep(pause)
    return await request()

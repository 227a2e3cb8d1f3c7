"""Sends requests to the API server, as plain JSON over aiohttp.

The Kubernetes library's client is not used, because a resource can be of any kind, and because
`exec` needs a WebSocket that can be streamed in both directions.

Every failure is raised as `ApiError`. A request that is refused with a 401 is repeated once, if the
credentials can be renewed. No other is repeated here: a caller that wants that uses
`retry_api_call`.
"""

import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Final, TypeAlias, TypeVar

import aiohttp

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.retrying import Retrier
from refloat_executor.backends.kubernetes.client.connector import Connector
from refloat_executor.backends.kubernetes.client.credentials import OWN_NAMESPACE, Credentials

T = TypeVar("T")
Params: TypeAlias = Sequence[tuple[str, str]]

_CALL_TIMEOUT: Final = aiohttp.ClientTimeout(total=40, sock_connect=5)
_READ_BUFFER: Final = 2 << 20
"""As in the library's own sessions. It holds the largest object that etcd stores by default."""


class ApiError(Exception):
    """An error reply from the API server or, if `status` is None, a failed connection."""

    def __init__(self, status: int | None, reason: str, message: str) -> None:
        super().__init__(message)
        self.status, self.reason, self.message = status, reason, message
        self.retry_after = 0.0
        """The seconds in the reply's Retry-After header."""
        self.fields: list[str] = []
        """The paths of the manifest's fields that the server blames."""
        self.may_have_taken_effect = status is None or status >= 500
        """Whether the server may have carried out the request in spite of the error."""

    @property
    def is_temporary(self) -> bool:
        """Whether the same request may succeed later. A 401 may, with reloaded credentials."""
        return self.status is None or self.status in (401, 429) or self.status >= 500


class Api:
    """A pool of connections to one API server. Call `open` before anything else."""

    namespace: str

    async def open(self, namespace: str | None) -> None:
        """Load the credentials, or raise Refused. `namespace` overrides the one that they name."""
        self._credentials = Credentials()
        try:
            await self._credentials.load()
        except Exception as error:  # The loaders raise whatever a bad file or plug-in makes them.
            raise Refused(
                "invalid",
                f"cannot load the Kubernetes configuration: {error}. Set KUBECONFIG to a "
                "kubeconfig file, or use --backend process.",
            ) from None
        self.namespace = namespace or self._credentials.namespace
        # Connections are not limited, because each running pod holds one for its log.
        self._connector = Connector(limit=0)
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            trust_env=True,  # HTTPS_PROXY and NO_PROXY apply, as they do to kubectl.
            read_bufsize=_READ_BUFFER,
        )

    async def close(self) -> None:
        await self._connector.abort_all()
        await self._session.close()

    @property
    def account(self) -> str | None:
        """The name of the executor's service account, if the executor runs in a pod."""
        with suppress(OSError, ValueError, KeyError, IndexError):
            claims = OWN_NAMESPACE.with_name("token").read_text().split(".")[1]
            return str(json.loads(base64.urlsafe_b64decode(claims + "=="))["sub"]).split(":")[3]
        return None

    async def call(self, method: str, path: str, params: Params = (), body: Json = None) -> Json:
        async with self._request(method, path, params, body, _CALL_TIMEOUT) as response:
            return json.loads(await response.read())

    async def stream(
        self, path: str, params: Params, read_timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        """Yield the body of a GET as it arrives. Close the iterator to end the request early.

        It fails if nothing arrives for `read_timeout` seconds.
        """
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=read_timeout)
        async with self._request("GET", path, params, None, timeout) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    @asynccontextmanager
    async def websocket(
        self, path: str, params: Params
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Open a WebSocket with the channel protocol that `exec` uses."""

        def connect(url: str, options: dict[str, Any]) -> Awaitable[Any]:
            return self._session.ws_connect(
                url, params=list(params), protocols=["v4.channel.k8s.io"], max_msg_size=0, **options
            )

        with _as_api_errors():
            async with await self._authenticated(connect, path) as websocket:
                yield websocket

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, params: Params, body: Json, timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        kind = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}

        async def send(url: str, options: dict[str, Any]) -> aiohttp.ClientResponse:
            options = options | {"headers": options["headers"] | kind}
            response = await self._session.request(
                method, url, params=list(params), json=body, timeout=timeout, **options
            )
            if response.status >= 400:
                async with response:
                    raise await _error_from(response)
            return response

        with _as_api_errors():
            async with await self._authenticated(send, path) as response:
                try:
                    yield response
                finally:
                    # The connection is still held only if the reply was not read to its end, and
                    # then it cannot be reused. It is aborted, because a clean TLS shutdown would
                    # wait for a server that is still sending.
                    if response.connection and response.connection.transport:
                        response.connection.transport.abort()

    async def _authenticated(
        self, send: Callable[[str, dict[str, Any]], Awaitable[T]], path: str
    ) -> T:
        """Call `send` with the URL and the credentials, and renew those if they are refused."""
        credentials = self._credentials
        options = await credentials.options()
        try:
            return await send(credentials.host + path, options)
        except (ApiError, aiohttp.WSServerHandshakeError) as error:
            if error.status != 401 or not await credentials.renew(options):
                raise
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            # A proxy in front of the server refuses an expired certificate by ending the
            # connection. That looks like any other break, so the request is not repeated.
            if credentials.has_certificate and type(error) is not aiohttp.ClientConnectorError:
                await credentials.renew(options)
            raise
        return await send(credentials.host + path, await credentials.options())


retry_api_call: Final = Retrier(
    is_temporary=lambda error: isinstance(error, ApiError) and error.is_temporary,
    tries=None,
    first_delay=0.4,
    max_delay=5,
    retry_after=lambda error: error.retry_after if isinstance(error, ApiError) else 0,
).retry_until_answered
"""Repeats a call for as long as the API server is down, because pods run on through an outage."""


@contextmanager
def _as_api_errors() -> Iterator[None]:
    """Turn the errors of a connection into ApiError."""
    try:
        yield
    except aiohttp.WSServerHandshakeError as error:
        raise ApiError(error.status, "", f"exec was refused with HTTP {error.status}") from None
    except (aiohttp.ClientError, TimeoutError, ConnectionError, json.JSONDecodeError) as error:
        reason = (
            "BadCertificate"
            if isinstance(error, aiohttp.ClientConnectorCertificateError)
            else "Unreachable"
        )
        failure = ApiError(None, reason, f"the API server: {str(error) or 'no answer'}")
        failure.may_have_taken_effect = not isinstance(error, aiohttp.ClientConnectorError)
        raise failure from None


async def _error_from(response: aiohttp.ClientResponse) -> ApiError:
    text = (await response.read()).decode(errors="replace")
    error = ApiError(response.status, response.reason or "", text.strip())
    # The body is normally a Status object, but a proxy or the server's throttling may answer in
    # plain text.
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        status = json.loads(text)
        error = ApiError(response.status, status.get("reason") or error.reason, status["message"])
        error.fields = [cause["field"] for cause in status["details"]["causes"]]
    with suppress(ValueError):
        error.retry_after = float(response.headers.get("Retry-After", 0))
    return error

"""The API server, as plain JSON over the connection that `kubernetes.aio` sets up."""

import asyncio
import base64
import importlib
import importlib.util
import json
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Final, TypeAlias

import aiohttp

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.retrying import Retrier

Params: TypeAlias = Sequence[tuple[str, str]]

_OWN_NAMESPACE: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CALL_TIMEOUT: Final = aiohttp.ClientTimeout(total=40, sock_connect=5)


class ApiError(Exception):
    """A refusal, or with no `status` a connection that failed."""

    def __init__(self, status: int | None, reason: str, message: str) -> None:
        super().__init__(message)
        self.status, self.reason, self.message = status, reason, message
        self.retry_after = 0.0
        self.fields: list[str] = []
        """Those that the server blames."""
        self.may_have_taken_effect = status is None or status >= 500
        """Whether the request may have taken effect all the same."""

    @property
    def is_temporary(self) -> bool:
        return self.status is None or self.status in (401, 429) or self.status >= 500


class Api:
    namespace: str
    _credentials_expired = False
    _loaded_at = 0.0

    async def open(self, namespace: str | None) -> None:
        self._library = await asyncio.to_thread(_import_library)
        try:
            default_namespace = await self._load_credentials()
            self._client = self._library.client.ApiClient(self._configuration)
        except Exception as error:  # The loaders raise whatever a bad file or plug-in makes them.
            raise Refused(
                "invalid",
                f"cannot load the Kubernetes configuration: {error}. Set KUBECONFIG to a "
                "kubeconfig file, or use --backend process.",
            ) from None
        self.namespace = namespace or default_namespace
        rest = self._client.rest_client
        # The library opens its session on first use, and has no call that streams a web socket.
        rest.pool_manager = rest.pool_manager or rest._create_pool_manager()
        self._session: aiohttp.ClientSession = rest.pool_manager

    async def close(self) -> None:
        await self._client.close()

    @property
    def account(self) -> str | None:
        """The service account that this is, if it runs in the cluster."""
        with suppress(OSError, ValueError, KeyError, IndexError):
            claims = _OWN_NAMESPACE.with_name("token").read_text().split(".")[1]
            return str(json.loads(base64.urlsafe_b64decode(claims + "=="))["sub"]).split(":")[3]
        return None

    async def call(self, method: str, path: str, params: Params = (), body: Json = None) -> Json:
        async with self._request(method, path, params, body, _CALL_TIMEOUT) as response:
            return json.loads(await response.read())

    async def stream(
        self, path: str, params: Params, read_timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        """The body of a reply as it arrives. Close the iterator to end it early."""
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=read_timeout)
        async with self._request("GET", path, params, None, timeout) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    @asynccontextmanager
    async def websocket(
        self, path: str, params: Params
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        with _as_api_errors(), self._noting_expiry():
            async with self._session.ws_connect(
                self._configuration.host + path,
                params=list(params),
                protocols=["v4.channel.k8s.io"],
                max_msg_size=0,
                **await self._request_options(),
            ) as websocket:
                yield websocket

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, params: Params, body: Json, timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, options = self._configuration.host + path, await self._request_options()
        if method == "PATCH":
            options["headers"]["Content-Type"] = "application/merge-patch+json"
        with _as_api_errors():
            async with self._session.request(
                method, url, params=list(params), json=body, timeout=timeout, **options
            ) as response:
                if response.status >= 400:
                    self._credentials_expired = self._credentials_expired or response.status == 401
                    raise await _error_from(response)
                try:
                    yield response
                finally:
                    # A reply that is left unread costs its connection. A polite TLS close would
                    # wait for the server, and so outlive an executor that is shutting down.
                    if response.connection and response.connection.transport:
                        response.connection.transport.abort()

    @contextmanager
    def _noting_expiry(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.WSServerHandshakeError as error:
            self._credentials_expired = self._credentials_expired or error.status == 401
            raise

    async def _request_options(self) -> dict[str, Any]:
        if self._credentials_expired and time.monotonic() - self._loaded_at > 1:
            self._loaded_at = time.monotonic()
            with suppress(Exception):  # The 401 that follows tells the user more.
                await self._load_credentials()
        settings = await self._configuration.auth_settings()
        return {
            "headers": {auth["key"]: auth["value"] for auth in settings.values() if auth["value"]},
            "proxy": self._configuration.proxy,
            "server_hostname": self._configuration.tls_server_name,
        }

    async def _load_credentials(self) -> str:
        """Read the configuration afresh. Gives the namespace that it names."""
        config, configuration = self._library.config, self._library.client.Configuration()
        configuration.connection_pool_maxsize = 0  # No limit: each running pod has a log stream.
        path = os.environ.get("KUBECONFIG")
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            loader = await config.load_kube_config(
                path or "~/.kube/config", client_configuration=configuration, persist_config=False
            )
            namespace = loader.current_context["context"].get("namespace", "default")
        self._configuration, self._loaded_at, self._credentials_expired = (
            configuration,
            time.monotonic(),
            False,
        )
        return namespace


retry_api_call: Final = Retrier(
    is_temporary=lambda error: isinstance(error, ApiError) and error.is_temporary,
    tries=None,
    first_delay=0.4,
    max_delay=5,
    retry_after=lambda error: error.retry_after if isinstance(error, ApiError) else 0,
).retry_until_answered
"""It outlasts any outage of the API server, because the pods go on running through one."""


def _import_library() -> Any:
    # kfp holds `kubernetes` at a release that has no `aio`; the same client exists on its own.
    name = "kubernetes.aio" if importlib.util.find_spec("kubernetes.aio") else "kubernetes_asyncio"
    return importlib.import_module(name)


@contextmanager
def _as_api_errors() -> Iterator[None]:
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
    # A proxy, or throttling, answers in plain text.
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        status = json.loads(text)
        error = ApiError(response.status, status.get("reason") or error.reason, status["message"])
        error.fields = [cause["field"] for cause in status["details"]["causes"]]
    with suppress(ValueError):
        error.retry_after = float(response.headers.get("Retry-After", 0))
    return error

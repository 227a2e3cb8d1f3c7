"""Sends requests to the API server, as plain JSON over aiohttp.

The Kubernetes library only loads the credentials, from a kubeconfig or from the pod's service
account. Its client is not used, because a resource can be of any kind, and because `exec` needs a
WebSocket that can be streamed in both directions.

Every failure is raised as `ApiError`, and no request is repeated here: a caller that wants that
uses `retry_api_call`. After a 401 the credentials are loaded again, so a new token needs no
restart.
"""

import asyncio
import base64
import importlib
import importlib.util
import json
import os
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Final, TypeAlias

import aiohttp

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.retrying import Retrier
from refloat_executor.backends.kubernetes.client.connector import Connector

Params: TypeAlias = Sequence[tuple[str, str]]

_OWN_NAMESPACE: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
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
    _credentials_expired = False
    _loaded_at = 0.0

    async def open(self, namespace: str | None) -> None:
        """Load the credentials, or raise Refused. `namespace` overrides the one that they name."""
        self._library = await asyncio.to_thread(_import_library)
        try:
            default_namespace = await self._load_credentials()
            tls = _tls_context(self._configuration)
        except Exception as error:  # The loaders raise whatever a bad file or plug-in makes them.
            raise Refused(
                "invalid",
                f"cannot load the Kubernetes configuration: {error}. Set KUBECONFIG to a "
                "kubeconfig file, or use --backend process.",
            ) from None
        self.namespace = namespace or default_namespace
        # Connections are not limited, because each running pod holds one for its log.
        self._connector = Connector(ssl=tls, limit=0)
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
            claims = _OWN_NAMESPACE.with_name("token").read_text().split(".")[1]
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
        url = self._configuration.host + path
        options = await self._request_options()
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
                    # The connection is still held only if the reply was not read to its end, and
                    # then it cannot be reused. It is aborted, because a clean TLS shutdown would
                    # wait for a server that is still sending.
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
        """The options of a request. After a 401, the credentials are reloaded first."""
        # At most once a second, since loading may run a credential plug-in.
        if self._credentials_expired and time.monotonic() - self._loaded_at > 1:
            self._loaded_at = time.monotonic()
            # If the reload fails, the 401 that follows tells the user more than this error would.
            with suppress(Exception):
                await self._load_credentials()
        settings = await self._configuration.auth_settings()
        return {
            "headers": {auth["key"]: auth["value"] for auth in settings.values() if auth["value"]},
            "proxy": self._configuration.proxy,
            "server_hostname": self._configuration.tls_server_name,
        }

    async def _load_credentials(self) -> str:
        """Load the configuration, and return the namespace that it names."""
        config = self._library.config
        configuration = self._library.client.Configuration()
        path = os.environ.get("KUBECONFIG")
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            loader = await config.load_kube_config(
                path or "~/.kube/config", client_configuration=configuration, persist_config=False
            )
            namespace = loader.current_context["context"].get("namespace", "default")
        self._configuration = configuration
        self._loaded_at = time.monotonic()
        self._credentials_expired = False
        return namespace


retry_api_call: Final = Retrier(
    is_temporary=lambda error: isinstance(error, ApiError) and error.is_temporary,
    tries=None,
    first_delay=0.4,
    max_delay=5,
    retry_after=lambda error: error.retry_after if isinstance(error, ApiError) else 0,
).retry_until_answered
"""Repeats a call for as long as the API server is down, because pods run on through an outage."""


def _import_library() -> Any:
    # kfp pins `kubernetes` to a release that has no `aio`. The package `kubernetes_asyncio` is the
    # same client under another name.
    name = "kubernetes.aio" if importlib.util.find_spec("kubernetes.aio") else "kubernetes_asyncio"
    return importlib.import_module(name)


def _tls_context(configuration: Any) -> ssl.SSLContext:
    """The certificate authority and the client certificate that the configuration names."""
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    if not configuration.verify_ssl:  # The kubeconfig says `insecure-skip-tls-verify`.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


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

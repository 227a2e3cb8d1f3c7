"""Loads the address and the credentials of the API server, and renews them when they are refused.

The Kubernetes library reads the kubeconfig or the pod's service account, and runs any exec plug-in.
A plug-in gives a token or a client certificate, and either may expire during a run.
"""

import asyncio
import importlib
import importlib.util
import os
import ssl
import time
from pathlib import Path
from typing import Any, Final

import structlog

OWN_NAMESPACE: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_RENEWAL_TIMEOUT: Final = 60
"""Seconds that a plug-in gets for a renewal, so that one which hangs is run again."""

log = structlog.get_logger()


class Credentials:
    """Call `load` before anything else."""

    namespace: str
    """The namespace that the configuration names."""

    def __init__(self) -> None:
        self._renewing = asyncio.Lock()
        self._tried_at = 0.0
        self._tls_source: object = None

    async def load(self) -> None:
        """Raises whatever a bad file or plug-in makes the library raise."""
        library = await asyncio.to_thread(_import_library)
        configuration = library.client.Configuration()
        path = os.environ.get("KUBECONFIG")
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            library.config.load_incluster_config(configuration)
            self.namespace = OWN_NAMESPACE.read_text().strip()
        else:
            loader = await library.config.load_kube_config(
                path or "~/.kube/config", client_configuration=configuration, persist_config=False
            )
            self.namespace = loader.current_context["context"].get("namespace", "default")
        # Connections are pooled by their context, so a new one leaves those of the old certificate.
        files = filter(None, (configuration.ssl_ca_cert, configuration.cert_file))
        source = [configuration.verify_ssl, *(Path(file).read_bytes() for file in files)]
        if source != self._tls_source:
            self._tls, self._tls_source = _tls_context(configuration), source
        self._configuration = configuration

    @property
    def host(self) -> str:
        return str(self._configuration.host)

    @property
    def has_certificate(self) -> bool:
        return bool(self._configuration.cert_file)

    async def options(self) -> dict[str, Any]:
        """The options of an aiohttp request."""
        settings = await self._configuration.auth_settings()
        return {
            "headers": {auth["key"]: auth["value"] for auth in settings.values() if auth["value"]},
            "proxy": self._configuration.proxy,
            "server_hostname": self._configuration.tls_server_name,
            "ssl": self._tls,
        }

    async def renew(self, refused: dict[str, Any]) -> bool:
        """Replace the `options` that were refused, and return whether there are others now."""
        async with self._renewing:
            # Many requests are refused at once, and a plug-in is run at most once a second.
            if await self.options() == refused and time.monotonic() - self._tried_at > 1:
                try:
                    async with asyncio.timeout(_RENEWAL_TIMEOUT):
                        await self.load()
                except Exception as error:
                    log.warning("cannot renew the Kubernetes credentials", error=repr(error))
                self._tried_at = time.monotonic()
            return await self.options() != refused


def _import_library() -> Any:
    # kfp pins `kubernetes` to a release that has no `aio`. The package `kubernetes_asyncio` is the
    # same client under another name.
    name = "kubernetes.aio" if importlib.util.find_spec("kubernetes.aio") else "kubernetes_asyncio"
    return importlib.import_module(name)


def _tls_context(configuration: Any) -> ssl.SSLContext:
    """The certificate authority and the client certificate that the configuration names."""
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    # From Python 3.13, the default demands extensions that the authorities of older clusters lack,
    # such as those of EKS. kubectl does not demand them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    if not configuration.verify_ssl:  # The kubeconfig says `insecure-skip-tls-verify`.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context

"""Finds the digest that a dependency would have for a pod that started now.

The caller compares it with the digest that a result recorded. A digest that cannot be found is
None, which never counts as unchanged.
"""

import asyncio
import json
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Final

from refloat.common import aio
from refloat.common.model import Json
from refloat.plan.identity import digest
from refloat.plan.manifests import at
from refloat.protocol.events import Dependency
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.dependencies.config_objects import read_config_object
from refloat_executor.backends.kubernetes.dependencies.images import (
    Prober,
    pinned_digest,
    probe_key,
)
from refloat_executor.backends.kubernetes.dependencies.references import Reference

ROOT_CERTIFICATE: Final = "kube-root-ca.crt"
"""The ConfigMap that Kubernetes puts in every namespace."""
_ANSWERS_KEPT: Final = 1024
_READ_TIMEOUT: Final = 30


def where(**parts: Json) -> str:
    """Build the text for `Dependency.where`, which says how to look the dependency up again.

    Without a `namespace` part, the executor's own namespace is meant.
    """
    given = {name: part for name, part in parts.items() if part}
    return json.dumps(given, sort_keys=True, separators=(",", ":")) if given else ""


async def cluster_dependency(cluster: Cluster, manifest: Json) -> Dependency:
    """The dependency on the cluster and the namespace that the manifest's object is in."""
    namespace = cluster.namespace_of(manifest)
    return Dependency(
        kind="cluster",
        name=namespace,
        where=where(namespace=at(manifest, "metadata.namespace")),
        digest=await retry_api_call(lambda: _cluster_digest(cluster, namespace)),
    )


async def _cluster_digest(cluster: Cluster, namespace: str) -> str | None:
    """A digest that identifies one namespace of one cluster, whatever address leads there.

    It uses the uid of the ConfigMap that holds the root certificate. The certificate itself would
    not do, since clusters may share one, as all of minikube's do.
    """
    root = await read_config_object(cluster, namespace, "config map", ROOT_CERTIFICATE)
    if root.found:
        return digest([namespace, root.found["metadata"]["uid"]])
    # Otherwise use the keys that sign the cluster's tokens, which every service account may read.
    try:
        pieces = [piece async for piece in cluster.api.stream("/openid/v1/jwks", (), 10)]
    except ApiError as error:
        if error.is_temporary:
            raise
        return None
    return digest([namespace, b"".join(pieces).hex()])


class DigestResolver:
    """Implements `Backend.digest_of`. Calls in one lookup scope share the costly answers."""

    def __init__(self, cluster: Cluster, keyed_hash: Callable[[bytes], str]) -> None:
        self._cluster, self._keyed_hash = cluster, keyed_hash
        self._prober = Prober(cluster)
        self._answers: OrderedDict[Hashable, asyncio.Task[str | None]] = OrderedDict()

    async def close(self) -> None:
        await aio.cancel_and_wait(*self._answers.values())
        await self._prober.close()

    async def digest_of(self, dependency: Dependency, lookup_scope: str) -> str | None:
        cluster, name = self._cluster, dependency.name
        if dependency.kind not in ("cluster", "image", "secret", "config map"):
            return None
        try:
            place = json.loads(dependency.where or "{}")
        except ValueError:  # Another back end recorded it.
            return None
        namespace = place.get("namespace") or cluster.api.namespace
        if dependency.kind == "cluster":
            return await self._shared_answer(
                (lookup_scope, namespace),
                lambda: _retry_with_timeout(lambda: _cluster_digest(cluster, namespace)),
            )
        if dependency.kind == "image":
            return pinned_digest(name) or await self._shared_answer(
                (lookup_scope, namespace, name, probe_key(place)),
                lambda: self._prober.probe(name, namespace, place),
            )
        # A Secret or a ConfigMap is read each time, because an earlier node of the same run may
        # have written it.
        name, _, key = name.partition("/")
        reference = Reference(dependency.kind, name, key or None)

        async def read() -> str | None:
            config_object = await read_config_object(cluster, namespace, reference.kind, name)
            return config_object.digest(reference, self._keyed_hash)

        return await _retry_with_timeout(read)

    async def _shared_answer(
        self, key: Hashable, ask: Callable[[], Awaitable[str | None]]
    ) -> str | None:
        """Call `ask` once for each key. A caller that is cancelled does not cancel the others."""

        async def answer() -> str | None:
            return await ask()

        if key not in self._answers:
            self._answers[key] = asyncio.create_task(answer())
        task = self._answers[key]
        self._answers.move_to_end(key)
        if len(self._answers) > _ANSWERS_KEPT and next(iter(self._answers.values())).done():
            self._answers.popitem(last=False)
        return await asyncio.shield(task)


async def _retry_with_timeout(read: Callable[[], Awaitable[str | None]]) -> str | None:
    """Retry `read` through an outage, but return None after `_READ_TIMEOUT` seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_READ_TIMEOUT):
            return await retry_api_call(read)
    return None

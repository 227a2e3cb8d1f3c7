"""Finds out which image a tag stands for, by having the cluster start a probe pod with it.

Only a cluster node can tell, because the answer depends on its pull secrets, its mirrors and the
images that it already holds. The probe's command does not exist, so nothing in the image runs. The
kubelet reports the image's digest all the same.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

import structlog

from refloat.common import aio
from refloat.common.model import Json
from refloat.plan.identity import digest
from refloat.plan.manifests import at, mappings, select
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.labels import INSTALLATION, PROBE_UNTIL
from refloat_executor.backends.kubernetes.pods.admission import fit_probe
from refloat_executor.backends.kubernetes.pods.helpers import helper_sizes
from refloat_executor.backends.kubernetes.pods.manifest import MAIN
from refloat_executor.backends.kubernetes.pods.status import container_statuses, read_pod

_TIMEOUT: Final = 300
"""Seconds for a whole probe, which may have to pull a large image."""
_STUCK_TIMEOUT: Final = 30
"""Seconds for a probe that is temporarily refused, is not scheduled, or cannot pull its image."""
_PERMANENT_REASONS: Final = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
"""A probe that waits for one of these reasons is given up at once."""
_REQUIRED: Final = "requiredDuringSchedulingIgnoredDuringExecution"
_NODE_SELECTION: Final = ("nodeName", "nodeSelector", "affinity")
_COPIED_FIELDS: Final = (
    "serviceAccountName", "imagePullSecrets", "nodeSelector", "runtimeClassName",
    "securityContext", "hostUsers", "os",
)  # fmt: skip
_SMALL: Final = {"cpu": "100m", "memory": "64Mi"}

log = structlog.get_logger()


def pinned_digest(image: str) -> str | None:
    """The digest in an image's name, if the name has one."""
    return image.partition("@")[2] or None


def image_digest(status: Json) -> str | None:
    """The digest of the image in a container's status, once the container has been created."""
    found = re.search(r"\w+:[0-9a-f]{32,}$", status.get("imageID") or "")
    return found[0] if found else None


def probe_settings(pod: Json, container: Json, manifest: Json) -> dict[str, Json]:
    """What a probe needs in order to be admitted, placed and pulled as this container was.

    `pod` is the pod as it ran, and `manifest` is what the user wrote. The result is stored in the
    dependency's `where`.
    """
    spec = {field: pod["spec"].get(field) for field in _COPIED_FIELDS}
    written = [mapping for _, mapping in mappings(manifest)]
    if any("nodeName" in mapping for mapping in written):
        spec["nodeName"] = pod["spec"].get("nodeName")
    if required := at(pod, f"spec.affinity.nodeAffinity.{_REQUIRED}"):
        spec["affinity"] = {"nodeAffinity": {_REQUIRED: required}}
    # Admission adds the tolerations with a time limit to every pod, and so to the probe too.
    tolerations = pod["spec"].get("tolerations") or ()
    spec["tolerations"] = [each for each in tolerations if "tolerationSeconds" not in each]
    # Only labels that the user wrote are copied. With an operator's labels, the operator would take
    # the probe for one of its own pods.
    keys = {key for mapping in written for _, labels in select(mapping, "labels") for key in labels}
    labels = pod["metadata"].get("labels") or {}
    sizes = {side: at(container, f"resources.{side}") or {} for side in ("requests", "limits")}
    own = {field: container.get(field) for field in ("imagePullPolicy", "securityContext")}
    return {
        "spec": _without_empty(spec),
        "container": _without_empty(own),
        "labels": {k: v for k, v in labels.items() if k in keys and not k.startswith("refloat/")},
        "priority": pod["spec"].get("priorityClassName"),
        "resources": _without_empty(
            {side: {n: size[n] for n in _SMALL if n in size} for side, size in sizes.items()}
        ),
    }


def probe_key(settings: Json) -> str:
    """A digest of the settings that decide which image is pulled. Equal keys can share a probe."""
    fields = (*_NODE_SELECTION, "serviceAccountName", "imagePullSecrets", "runtimeClassName")
    policy = at(settings, "container.imagePullPolicy")
    return digest([policy, *(at(settings, f"spec.{field}") for field in fields)])


def probe_manifests(image: str, settings: Json, stated: Json) -> Iterator[Json]:
    """The probe pods to try, in order, until the API server admits one.

    `stated` are the operator's sizes for Refloat's own containers.
    """
    spec = settings.get("spec", {}) | {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    container = settings.get("container", {}) | {
        "name": MAIN,
        "image": image,
        "command": [f"/refloat-probe-{secrets.token_hex(8)}"],
    }
    sizes = helper_sizes({"requests": _SMALL, "limits": _SMALL}, stated, steady=True)
    small = {"containers": [container | {"resources": sizes}]}
    # A policy may demand the task's own labels, size or priority. They are the second choice,
    # because with them the probe may wait in a queue, wait for room or preempt another pod.
    as_the_task = {
        "containers": [container | {"resources": settings.get("resources", {})}],
        "priorityClassName": settings.get("priority"),
    }
    # The last two tries have no service account. A node of the run may have created the account,
    # which was then deleted with the run.
    for account in ({}, {"serviceAccountName": None}):
        for labels, shape in (({}, small), (settings.get("labels", {}), as_the_task)):
            yield {"metadata": {"labels": labels}, "spec": spec | shape | account}


def settings_for_any_node(settings: Json) -> Json:
    """The settings for when no selected cluster node is available, or None if there are none.

    A pool that has been scaled to zero would get a new cluster node, which would pull the image. So
    a fresh pull on any other cluster node gives the same answer.
    """
    spec, container = settings.get("spec", {}), settings.get("container", {})
    if spec.keys().isdisjoint(_NODE_SELECTION) or container.get("imagePullPolicy") == "Never":
        return None
    return settings | {
        "spec": {field: value for field, value in spec.items() if field not in _NODE_SELECTION},
        "container": container | {"imagePullPolicy": "Always"},
    }


def _pods_in(namespace: str) -> str:
    return join_path("/api/v1/namespaces", namespace, "pods")


def _without_empty(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}


class _NoAnswer(Exception):
    """The probe cannot give a digest, for the reason in the message."""


class Prober:
    """Runs probe pods, and deletes each one afterwards."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._removals: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        """Wait for the deletes that are under way."""
        await asyncio.gather(*self._removals)

    async def probe(self, image: str, namespace: str, settings: Json) -> str | None:
        """Return the digest that `image` stands for, or None if it cannot be found out in time."""
        try:
            async with asyncio.timeout(_TIMEOUT):
                found = await self._run_probe(namespace, image, settings)
                return found or await self._run_probe(
                    namespace, image, settings_for_any_node(settings)
                )
        except (_NoAnswer, TimeoutError) as error:
            log.warning("cannot learn an image's digest", image=image, why=str(error) or "too slow")
            return None

    async def _run_probe(self, namespace: str, image: str, settings: Json) -> str | None:
        """Return the digest from one probe pod, or raise _NoAnswer.

        Returns None if no selected cluster node has room, and any other could answer instead.
        """
        pods = _pods_in(namespace)
        name = f"refloat-probe-{secrets.token_hex(8)}"
        changed = asyncio.Event()
        follower = Follower(changed)
        stuck_at = None
        try:
            with self._cluster.watch(pods, self._cluster.installation_selector).following(
                follower, [name]
            ):
                uid = follower.observe(await self._create(namespace, name, image, settings))
                while True:
                    changed.clear()
                    pod = follower.objects[uid]
                    if found := image_digest(container_statuses(pod).get(MAIN, {})):
                        return found
                    view = read_pod(pod, gone=uid in follower.gone)
                    if view.ended:
                        raise _NoAnswer(view.failure.message if view.failure else "it has no id")
                    stuck_at = (stuck_at or time.monotonic()) if view.trouble else None
                    if view.trouble and stuck_at:
                        if view.trouble.reason == "Unschedulable" and settings_for_any_node(
                            settings
                        ):
                            return None
                        if (
                            view.trouble.reason in _PERMANENT_REASONS
                            or time.monotonic() > stuck_at + _STUCK_TIMEOUT
                        ):
                            raise _NoAnswer(view.trouble.message)
                    await aio.wait_for_event(changed, 1)
        finally:
            # The removal is a task of its own, so that it goes on if this call is cancelled.
            removal = asyncio.create_task(self._remove(join_path(pods, name)))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)
            await asyncio.shield(removal)

    async def _create(self, namespace: str, name: str, image: str, settings: Json) -> Json:
        """Create the first probe pod that the API server admits, or raise _NoAnswer."""
        cluster, pods = self._cluster, _pods_in(namespace)
        give_up_at = time.monotonic() + _STUCK_TIMEOUT
        while True:
            errors = []
            for pod in probe_manifests(image, settings, cluster.config.current.helper_resources):
                metadata = {
                    "name": name,
                    "namespace": namespace,
                    "labels": pod["metadata"]["labels"] | {INSTALLATION: cluster.installation},
                    "annotations": {PROBE_UNTIL: str(int(time.time()) + _TIMEOUT)},
                }
                manifest = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
                await fit_probe(cluster, manifest)
                try:
                    return await cluster.api.call("POST", pods, (), manifest)
                except ApiError as error:
                    errors.append(error)
                with suppress(ApiError):  # A create may have taken effect without an answer.
                    if errors[-1].reason == "AlreadyExists":
                        return await cluster.api.call("GET", join_path(pods, name))
                if errors[-1].is_temporary:
                    break
            worth_retrying = any(
                e.is_temporary or e.status == 409 or "quota" in e.message for e in errors
            )
            if not worth_retrying or time.monotonic() > give_up_at:
                raise _NoAnswer(errors[0].message)
            await asyncio.sleep(max(2, errors[-1].retry_after))

    async def _remove(self, path: str) -> None:
        with suppress(ApiError, TimeoutError):  # Then the sweeper will remove it.
            async with asyncio.timeout(10):
                await self._cluster.delete(path, grace=0)

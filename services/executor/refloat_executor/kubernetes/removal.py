"""Removes an object and waits until it is gone, whatever would hold it back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, TypeAlias

import structlog

from refloat.model import Json
from refloat_executor.attempt import STOP_GRACE
from refloat_executor.kubernetes.api import ApiError, patiently
from refloat_executor.kubernetes.cluster import Cluster

_Pause: TypeAlias = Callable[[float], Awaitable[None]]
_SILENT_NODE: Final = 30

log = structlog.get_logger()


async def remove(
    cluster: Cluster,
    path: str,
    uid: str | None,
    grace: int = STOP_GRACE,
    pause: _Pause = asyncio.sleep,
) -> None:
    """`grace` is for a pod. A refusal is logged, and left to the sweeper.

    `pause` waits between looks. A caller that watches the object can wait until it is gone.
    """
    try:
        found = await cluster.delete(path, uid=uid, grace=grace if "/pods/" in path else None)
        # The finalizers of these guard data, or a whole namespace, and are never taken off.
        if found and found["kind"] not in ("PersistentVolumeClaim", "Namespace"):
            await _see_off(cluster, path, found, grace, pause)
    except ApiError as error:
        log.warning("cannot delete", path=path, error=error.message)


async def _see_off(cluster: Cluster, path: str, found: Json, grace: int, pause: _Pause) -> None:
    uid, is_pod = found["metadata"]["uid"], found["kind"] == "Pod"
    began, delay = time.monotonic(), 0.05
    patience = cluster.config.current.finalizer_grace + (grace if is_pod else 0)
    while found and found["metadata"]["uid"] == uid:
        waited = time.monotonic() - began
        if waited > patience and (finalizers := found["metadata"].get("finalizers")):
            log.warning("removing finalizers", path=path, finalizers=finalizers)
            patch = {"metadata": {"uid": uid, "finalizers": None}}
            with suppress(ApiError):
                await cluster.api.call("PATCH", path, (), patch)
        if waited > patience + _SILENT_NODE:
            # Whatever its node still does is not heard.
            await cluster.delete(path, uid=uid, grace=0)
            return
        await pause(delay := min(delay * 1.3, 1))
        found = await patiently(lambda: cluster.get(path))

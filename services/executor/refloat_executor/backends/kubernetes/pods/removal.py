"""Removes an object, and waits a limited time for it to go.

Nothing is removed by force. A finalizer stands for another controller's clean-up, and a pod that is
deleted by force may run on unseen. What stays behind holds back the next attempt instead: see
`predecessors`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final, TypeAlias

import structlog

from refloat.common.model import Json
from refloat_executor.attempts.context import STOP_GRACE
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.pods.status import may_run

_Pause: TypeAlias = Callable[[float], Awaitable[None]]
NODE_ANSWER_TIMEOUT: Final = 30
"""How long after a pod's grace period its node is given to say that the pod has ended."""

log = structlog.get_logger()


async def remove(
    cluster: Cluster,
    path: str,
    uid: str | None,
    grace: int = STOP_GRACE,
    pause: _Pause = asyncio.sleep,
) -> None:
    """`grace` is for a pod, and is at least 1. A refusal is logged, and left to the sweeper.

    `pause` waits between looks. A caller that watches the object can wait until it is gone.
    """
    try:
        found = await cluster.delete(path, uid=uid, grace=grace if "/pods/" in path else None)
        # These go only after all that uses them, and nothing of theirs can run.
        if found and found["kind"] not in ("PersistentVolumeClaim", "Namespace"):
            await _wait_until_gone(cluster, path, found, grace, pause)
    except ApiError as error:
        log.warning("cannot delete", path=path, error=error.message)


async def _wait_until_gone(
    cluster: Cluster, path: str, found: Json, grace: int, pause: _Pause
) -> None:
    uid, is_pod = found["metadata"]["uid"], found["kind"] == "Pod"
    began, delay = time.monotonic(), 0.05
    while found and found["metadata"]["uid"] == uid:
        finalizers = found["metadata"].get("finalizers")
        only_finalizers_remain = not is_pod or (finalizers and not may_run(found))
        timeout = (
            cluster.config.current.finalizer_grace
            if only_finalizers_remain
            else grace + NODE_ANSWER_TIMEOUT
        )
        if time.monotonic() - began > timeout:
            log.warning("going on while it is still being deleted", path=path, held_by=finalizers)
            if not is_pod:  # What it owns would otherwise stay for as long as it does.
                await cluster.delete(path, uid=uid, foreground=True)
            return
        await pause(delay := min(delay * 1.3, 1))
        found = await retry_api_call(lambda: cluster.get(path))

"""Deletes an object of any kind, and waits a limited time for it to go.

Nothing is removed by force. A finalizer stands for another controller's clean-up, so it is never
taken off, and a pod that is deleted by force may go on running unseen. A pod that outlasts the wait
holds back the next attempt instead: see `predecessors`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final, TypeAlias

import structlog

from refloat.common import aio
from refloat.common.model import Json
from refloat_executor.attempts.context import STOP_GRACE
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.pods.status import may_run

_Pause: TypeAlias = Callable[[float], Awaitable[None]]
NODE_ANSWER_TIMEOUT: Final = 30
"""Seconds after a pod's grace period in which its kubelet must confirm that the pod has ended."""

log = structlog.get_logger()


async def remove(
    cluster: Cluster,
    path: str,
    uid: str | None,
    grace: int = STOP_GRACE,
    pause: _Pause = asyncio.sleep,
    until: asyncio.Event | None = None,
) -> None:
    """Delete the object and wait for it. A refusal is logged, and left to the sweeper.

    `grace` applies only to a pod. It must be at least 1, because 0 is a forced delete. `pause` is
    awaited between reads of the object, so a caller that watches the object can end the wait early.
    The wait also ends when `until` is set, but the request to delete is always made.
    """
    try:
        found = await cluster.delete(path, uid=uid, grace=grace if "/pods/" in path else None)
        # These kinds go only after everything that uses them, and run nothing themselves, so there
        # is no reason to wait for them.
        if found and found["kind"] not in ("PersistentVolumeClaim", "Namespace"):
            waiting = _wait_until_gone(cluster, path, found, grace, pause)
            await (aio.run_until(until, waiting) if until else waiting)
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
            # The objects that it owns would otherwise stay until its finalizers are removed.
            if not is_pod:
                await cluster.delete(path, uid=uid, foreground=True)
            return
        delay = min(delay * 1.3, 1)
        await pause(delay)
        found = await retry_api_call(lambda: cluster.get(path))

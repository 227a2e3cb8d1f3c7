"""Adds Kueue's reason to the facts of a pod or a resource that a queue holds back.

The held object says only that it is suspended or gated. The reason is in the Workload that Kueue
makes for it, and that the object owns.
"""

import asyncio
from contextlib import ExitStack
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at, version_of
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.client.lists import list_all
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.pods.status import condition
from refloat_executor.failures import facts

GROUP: Final = "kueue.x-k8s.io"
HELD: Final = ("Suspended", "SchedulingGated")
"""The reasons of the facts that a queue may be behind."""
_OWNER_LABEL: Final = f"{GROUP}/job-uid"


def with_queue_reason(found: Facts, workload: Json) -> Facts:
    waiting = condition(workload.get("status") or {}, "QuotaReserved", "False")
    if not at(waiting, "message"):
        return found
    message = f"{found.message.rstrip('.')}. Kueue says: {waiting['message']}"
    return found.model_copy(update={"message": facts(found.stage, "", message).message})


class QueueFollower:
    """Follows the Workloads of one attempt, from when something of it is first held back."""

    def __init__(self, cluster: Cluster, changed: asyncio.Event) -> None:
        self._cluster, self._stack = cluster, ExitStack()
        self._owners: set[str] = set()
        self._workloads = Follower(changed, lambda workload: _owner_of(workload) in self._owners)
        self._is_following = self._is_refused = False

    async def explain(self, found: Facts, held: Json) -> Facts:
        """Return `found`, with the queue's reason if a queue is what holds `held` back."""
        if found.reason not in HELD:
            return found
        if (uid := held["metadata"]["uid"]) not in self._owners:
            await self._follow(held)
        if self._is_refused:
            note = ". Kueue may know why, but the executor may not list its workloads"
            return found.model_copy(update={"message": found.message + note})
        own = [each for each in self._workloads.objects.values() if _owner_of(each) == uid]
        return with_queue_reason(found, max(own, key=version_of)) if own else found

    def close(self) -> None:
        self._stack.close()

    async def _follow(self, held: Json) -> None:
        cluster, uid = self._cluster, held["metadata"]["uid"]
        self._owners.add(uid)
        try:
            if (group := await cluster.get(f"/apis/{GROUP}")) is None:
                return
            kind = {"apiVersion": at(group, "preferredVersion.groupVersion"), "kind": "Workload"}
            path = await cluster.collection(kind | {"metadata": held["metadata"]})
            if not self._is_following:
                self._is_following = True
                watch = cluster.watch(path, [("labelSelector", _OWNER_LABEL)])
                self._stack.enter_context(watch.following(self._workloads))
            own, _ = await list_all(cluster.api, path, [("labelSelector", f"{_OWNER_LABEL}={uid}")])
        except ApiError as error:
            self._is_refused = error.status == 403
            if error.is_temporary:  # The next change of the held object brings another try.
                self._owners.discard(uid)
            else:
                self.close()
            return
        for workload in own:
            self._workloads.observe(workload)


def _owner_of(workload: Json) -> str | None:
    return (at(workload, "metadata.labels") or {}).get(_OWNER_LABEL)

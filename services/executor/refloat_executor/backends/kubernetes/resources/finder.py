"""Finds the pods that a resource owns, and the events about the resource and about them.

The kind's labels choose the candidates, so that the executor need not watch every pod. `ownership`
then decides. For a kind without such labels, each new pod of the namespace is a candidate.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Final

from refloat.common import aio
from refloat.common.model import Json
from refloat.plan.manifests import at, version_of
from refloat.plan.resource_kinds import Kind
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.lists import list_all
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.resources.ownership import Ownership, Unreadable
from refloat_executor.backends.kubernetes.resources.refusals import refusal_in

_WATCH_DELAY: Final = 10
"""Seconds to wait for the watch to report the end of a pod that a list no longer has."""


class PodFinder:
    """Call `start` before creating the resource, and `update` whenever `changed` is set."""

    def __init__(
        self, cluster: Cluster, manifest: Json, kind: Kind, own: Follower, changed: asyncio.Event
    ) -> None:
        self._cluster, self._manifest, self._kind = cluster, manifest, kind
        self._changed = changed
        self.collection = cluster.core_collection("pods", manifest)
        rows = kind.pods or ([] if kind.is_pod or kind.success == "true" else [{}])
        self._rows = [(row, Follower(changed, partial(self._is_candidate, row))) for row in rows]
        self._followers = [own] if kind.is_pod else [follower for _, follower in self._rows]
        self._events = Follower(changed, self._is_relevant_event)
        self._resource: Json = None
        self._ownership: Ownership | None = None
        self._selectors: list[str | None] = []
        self._owned: dict[str, str] = {}
        """The name of each pod that the resource owns, by uid."""
        self._checked: dict[str, int] = {}
        """The version at which each other pod or event was found not to be the resource's."""
        self._own_refusals: set[str] = set()
        self.unreadable: set[str] = set()
        """The kinds of owners that the executor may not read, and so cannot see past."""

    def start(self, stack: ExitStack) -> None:
        cluster = self._cluster
        for row, follower in self._rows:
            # The watch asks only that the labels exist, so that all attempts of a kind share it.
            watch = cluster.watch(self.collection, [("labelSelector", ",".join(row))])
            stack.enter_context(watch.following(follower))
        events = cluster.watch(cluster.core_collection("events", self._manifest))
        stack.enter_context(events.following(self._events))

    async def update(self, resource: Json, *, relist: bool) -> None:
        """With `relist` the pods are listed first, as their watch may be behind the resource's."""
        self._resource = resource
        ownership = self._ownership = self._ownership or Ownership(resource, self._fetch)
        selectors = [self._selector(row) for row, _ in self._rows]
        if relist or selectors != self._selectors:
            self._selectors = selectors
            self._checked.clear()
            for selector, (_, follower) in zip(selectors, self._rows, strict=True):
                if selector is not None:
                    await self._list(selector, follower)
        for follower in self._followers:
            for uid, pod in list(follower.objects.items()):
                if uid not in self._owned and self._is_unchecked(pod):
                    await self._check(ownership, pod)
                if uid in follower.gone and uid not in self._owned and not self._kind.is_pod:
                    follower.forget(uid)
        for uid, event in list(self._events.objects.items()):
            if uid not in self._own_refusals and self._is_unchecked(event) and refusal_in(event):
                with suppress(Unreadable):
                    if await ownership.owns_subject_of(event):
                        self._own_refusals.add(uid)

    def pods(self) -> Iterator[tuple[Json, bool, Json]]:
        """Yield each pod's latest version, whether it is gone, and its last before a deletion."""
        for follower in self._followers:
            for uid in [uid for uid in follower.objects if uid in self._owned]:
                yield follower.objects[uid], uid in follower.gone, follower.before_deletion.get(uid)

    @property
    def events(self) -> list[Json]:
        return sorted(self._events.objects.values(), key=version_of)

    @property
    def refusals(self) -> list[Json]:
        return [self._events.objects[uid] for uid in self._own_refusals]

    def _is_unchecked(self, found: Json) -> bool:
        """Whether this version is new. It then counts as checked."""
        uid, version = found["metadata"]["uid"], version_of(found)
        is_new, self._checked[uid] = self._checked.get(uid) != version, version
        return is_new

    async def _check(self, ownership: Ownership, pod: Json) -> None:
        name = pod["metadata"]["name"]
        try:
            if await ownership.owns(pod):
                self._owned[pod["metadata"]["uid"]] = name
        except Unreadable as error:
            # Without labels to go by, most candidates are plainly someone else's.
            if self._kind.pods or self._resource["metadata"]["name"] in name:
                self.unreadable.add(str(error))

    async def _fetch(self, reference: Json) -> Json:
        cluster = self._cluster

        async def get() -> Json:
            kind = {"apiVersion": reference.get("apiVersion", "v1"), "kind": reference["kind"]}
            path = await cluster.collection(kind | {"metadata": self._manifest["metadata"]})
            return await cluster.get(join_path(path, reference["name"]))

        try:
            return await retry_api_call(get)
        except ApiError as error:
            if error.status == 403:
                raise Unreadable(reference["kind"]) from None
            return None

    def _selector(self, row: dict[str, str]) -> str | None:
        """None while a label's value is missing, as one from the status is at first."""
        values = {label: at(self._resource, field) for label, field in row.items()}
        return ",".join(f"{k}={v}" for k, v in values.items()) if all(values.values()) else None

    async def _list(self, selector: str, follower: Follower) -> None:
        # A RayJob that its operator retries has a new cluster, and so its selector changes.
        wanted = dict(pair.split("=", 1) for pair in selector.split(",") if pair).items()
        known = {
            uid
            for uid, pod in follower.objects.items()
            if uid not in follower.gone and wanted <= (at(pod, "metadata.labels") or {}).items()
        }
        # If the list fails, the watch still brings the pods' changes.
        with suppress(ApiError):
            params = [("labelSelector", selector)]
            pods, _ = await list_all(self._cluster.api, self.collection, params)
            missing = known - {follower.observe(pod) for pod in pods}
            # Only the watch can say how a pod that is gone had ended.
            give_up_at = time.monotonic() + _WATCH_DELAY
            while missing - follower.gone and (left := give_up_at - time.monotonic()) > 0:
                self._changed.clear()
                await aio.wait_for_event(self._changed, left)
            for uid in missing & follower.objects.keys():
                follower.mark_gone(uid)

    def _is_candidate(self, row: dict[str, str], pod: Json) -> bool:
        resource, metadata = self._resource, pod["metadata"]
        if resource is None or not metadata.get("ownerReferences"):
            return False
        if metadata["creationTimestamp"] < resource["metadata"]["creationTimestamp"]:
            return False
        labels = metadata.get("labels") or {}
        return all(labels.get(label) == at(resource, field) for label, field in row.items())

    def _is_relevant_event(self, event: Json) -> bool:
        """Whether the event may be about one of the pods, their volumes, or a refused pod."""
        subject, name = event["involvedObject"], self._manifest["metadata"]["name"]
        if subject.get("kind") == "PersistentVolumeClaim" or subject.get("uid") in self._owned:
            return True
        # What an operator makes for a resource has the resource's name in its own.
        return name in subject.get("name", "")

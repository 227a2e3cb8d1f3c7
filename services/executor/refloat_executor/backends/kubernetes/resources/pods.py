"""Finds the pods of a resource, copies their logs, and remembers how they failed.

The pods are made by the resource's operator, so they need not carry Refloat's labels. A pod
certainly belongs to the resource if the resource owns it, or if it has the labels that the kind's
row names. For a kind without such labels, pods are also guessed from their labels and names. A
guessed pod is read, but is left for Kubernetes to delete.
"""

import asyncio
import time
from contextlib import ExitStack, suppress
from typing import Final

from refloat.common import aio
from refloat.common.model import Json, utc_now
from refloat.plan.manifests import at, containers_of
from refloat.plan.resource_kinds import WORKLOADS, Kind
from refloat.protocol.events import Facts
from refloat_executor.attempts.context import STOP_GRACE, AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.exec import CommandFailed
from refloat_executor.backends.kubernetes.client.logs import LogFollower
from refloat_executor.backends.kubernetes.client.watch import Follower, version_of
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.labels import NODE_DIGEST, PROBE_UNTIL, read_mark
from refloat_executor.backends.kubernetes.pods import removal
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.pods.predecessors import mark_as_predecessor
from refloat_executor.backends.kubernetes.pods.status import (
    PodView,
    container_statuses,
    may_run,
    read_pod,
    start_time,
)
from refloat_executor.backends.kubernetes.resources.status import (
    is_expendable,
    is_one_pod,
    main_containers,
    refusal_facts,
)
from refloat_executor.backends.kubernetes.transfer.relay import RelayRoute
from refloat_executor.metrics.meter import is_primary

_LOG_TIMEOUT: Final = 20
"""Seconds to wait for the rest of the logs of a resource that has ended."""
_GARBAGE_COLLECTOR_TIMEOUT: Final = 5


class ResourcePods:
    """The pods of one attempt's resource. `changed` is set whenever `update` has work to do."""

    def __init__(
        self,
        cluster: Cluster,
        attempt: AttemptContext,
        manifest: Json,
        kind: Kind,
        recorder: DependencyRecorder,
        changed: asyncio.Event,
    ) -> None:
        self._cluster, self._attempt, self._manifest, self._kind = cluster, attempt, manifest, kind
        self._recorder, self._changed = recorder, changed
        self._collection = cluster.core_collection("pods", manifest)
        self._owner: Json = None
        """The latest version of the resource, once it exists."""
        self._selectors: list[dict[str, str]] | None = None
        """The sets of labels, any of which marks a pod as the resource's."""
        self._pods = Follower(changed, self._is_member)
        self._events = Follower(changed, self._is_relevant_event)
        self._logs: dict[tuple[str, str], LogFollower] = {}
        self._stack = ExitStack()
        self._measuring = asyncio.Lock()
        self._released: set[str] = set()
        """The names of the pods whose metrics have been read, and whose helper may exit."""
        self._removed: set[str] = set()
        self.views: dict[str, PodView] = {}
        """Each pod as of the last `update`, by name."""
        self.failures: dict[str, Facts] = {}
        """The failure of each pod that has one, by name, in the order in which they were seen."""

    def start(self) -> None:
        """Start to watch the namespace's pods and events. Call it before creating the resource."""
        for plural, follower in (("pods", self._pods), ("events", self._events)):
            watch = self._cluster.watch(self._cluster.core_collection(plural, self._manifest))
            self._stack.enter_context(watch.following(follower))

    async def update(self, owner: Json, *, relist: bool = False) -> None:
        """Bring `views` and `failures` up to date, and follow the logs of new containers.

        With `relist` the pods are listed first, because their watch may be behind the resource's.
        """
        self._owner = owner
        selectors = [
            {label: at(owner, field) for label, field in row.items()} for row in self._kind.pods
        ]
        # A label's value may be in the status, which the operator writes only later.
        selectors = [labels for labels in selectors if all(labels.values())]
        if relist or selectors != self._selectors:
            self._selectors = selectors
            await self._list()
        events = sorted(self._events.objects.values(), key=version_of)
        for uid, pod in list(self._pods.objects.items()):
            name, mains = pod["metadata"]["name"], main_containers(pod, self._manifest, self._kind)
            await self._recorder.note_started_containers(pod, mains)
            view = read_pod(
                pod,
                # If a newer version came during the await, this one is not the pod's last.
                gone=uid in self._pods.gone and pod is self._pods.objects[uid],
                mains=mains,
                events=events,
                before_deletion=self._pods.before_deletion.get(uid),
                withheld=self._recorder.withheld,
            )
            self.views[name] = view
            failure = view.effective_failure
            # If a pod is deleted after it has failed, the earlier failure is kept.
            if failure and (failure.reason != "PodDeleted" or name not in self.failures):
                self.failures[name] = self._with_pod_name(name, failure)
            if view.crash and not (failure and failure.disruption):
                self.failures[name] = self._with_pod_name(name, view.crash)
            self._follow_logs(pod, view, mains)

    @property
    def any_started(self) -> bool:
        return any(view.started_at for view in self.views.values())

    @property
    def trouble(self) -> Facts | None:
        """What holds up one of the pods, or keeps the operator from creating one."""
        stuck = [(name, view.trouble) for name, view in self.views.items() if view.trouble]
        # A pod that only waits for room must not hide one that can never start.
        if stuck:
            name, trouble = min(stuck, key=lambda pair: pair[1].reason == "Unschedulable")
            return self._with_pod_name(name, trouble)
        refused = [e for e in self._events.objects.values() if e.get("reason") == "FailedCreate"]
        if refused:
            # A controller's refused create counts only if no pod is active or has been made since.
            last = max(refused, key=version_of)
            when = last.get("lastTimestamp") or last["metadata"]["creationTimestamp"]
            created = (pod["metadata"]["creationTimestamp"] for pod in self._pods.objects.values())
            if all(view.ended for view in self.views.values()) and all(c < when for c in created):
                return refusal_facts(last)
        return None

    @property
    def false_success(self) -> Facts | None:
        """The failure of a pod that was cut short but exited with 0, which misleads its owner."""
        if self._kind.is_pod or self._kind.is_job:
            return next((each for each in self.failures.values() if each.exit_code == 0), None)
        # An operator that is not in the table may delete its workers once their work is done, so
        # there a deleted pod does not count.
        is_known = any(row.name == self._kind.name for row in WORKLOADS)
        newest_by_name = {pod["metadata"]["name"]: pod for pod in self._pods.objects.values()}
        for name, pod in newest_by_name.items():
            failure = self._view_of(pod).effective_failure
            if failure is None or failure.exit_code != 0:
                continue
            if failure.reason == "PodDeleted" and not is_known:
                continue
            if not is_expendable(pod, self._kind) and not self._was_replaced(pod):
                return self._with_pod_name(name, failure)
        return None

    def _was_replaced(self, pod: Json) -> bool:
        """Whether a later pod with the same `generateName` ran to its end and succeeded."""
        name_prefix = at(pod, "metadata.generateName")
        made = pod["metadata"]["creationTimestamp"]
        later = (
            self._view_of(other)
            for other in self._pods.objects.values()
            if name_prefix and at(other, "metadata.generateName") == name_prefix
            if other["metadata"]["creationTimestamp"] > made
        )
        return any(view.ended and not view.failure and not view.may_be_cut_short for view in later)

    async def finish_logs(self, timeout: float = _LOG_TIMEOUT) -> None:
        await asyncio.gather(*(log.finish(timeout) for log in self._logs.values()))

    async def measure(self) -> None:
        """Read each pod's metrics file, and release the drain helper of each pod that has ended."""
        if (meter := self._attempt.meter) is None or not meter.collector.path:
            return
        async with self._measuring:
            for pod in list(self._pods.objects.values()):
                name = pod["metadata"]["name"]
                view = self._view_of(pod)
                helper = RelayRoute(self._cluster.api, self._path_of(pod), self._attempt)
                if DRAIN in view.running and name not in self._released:
                    # After an error, the read is repeated at the pod's next change or on a timer.
                    with suppress(ApiError, CommandFailed):
                        if is_primary(meter.collector, pod):
                            await helper.measure(meter, final=view.ended)
                        if view.ended:
                            await helper.release()
                            self._released.add(name)

    @property
    def has_unread_metrics(self) -> bool:
        """Whether a pod has ended whose metrics file is yet to be read."""
        waiting = (
            n for n, v in self.views.items() if v.ended and (v.drain_pending or DRAIN in v.running)
        )
        return not self._released.issuperset(waiting)

    async def delete_failed(self) -> None:
        """Delete each failed pod that a sidecar keeps alive, so that its Job counts the failure."""
        for uid, pod in list(self._pods.objects.items()):
            view = self._view_of(pod)
            if view.failure and view.running and not view.disruption:
                with suppress(ApiError):
                    await self._cluster.delete(self._path_of(pod), uid=uid, grace=1)

    async def remove(self) -> None:
        """Delete the pods that certainly are the resource's, and wait for them.

        The garbage collector would delete them too, but later, and with each pod's own grace
        period.
        """
        removals = []
        for uid, pod in self._present.items():
            if self._is_certainly_ours(pod) and uid not in self._removed:
                self._removed.add(uid)
                grace = STOP_GRACE if self._view_of(pod).needs_grace else 1
                removals.append(removal.remove(self._cluster, self._path_of(pod), uid, grace))
        await asyncio.gather(*removals)

    async def mark_running(self) -> None:
        """Label the pods that may still be running, so that the next attempt waits for them."""
        unmarked = {
            uid: self._path_of(pod)
            for uid, pod in self._present.items()
            if may_run(pod) and not read_mark(pod, NODE_DIGEST)
            if self._is_certainly_ours(pod) or at(pod, "metadata.deletionTimestamp")
        }
        await asyncio.gather(
            *(mark_as_predecessor(self._cluster, self._attempt, p, u) for u, p in unmarked.items())
        )

    async def wait_for_garbage_collector(self) -> None:
        """After the resource is deleted, wait briefly for its guessed pods to be deleted too.

        A guessed pod that is deleted then was the resource's after all, and `mark_running` labels
        it.
        """
        give_up_at = time.monotonic() + _GARBAGE_COLLECTOR_TIMEOUT
        while (left := give_up_at - time.monotonic()) > 0 and any(
            may_run(pod) and at(pod, "metadata.ownerReferences")
            for pod in self._present.values()
            if not self._is_certainly_ours(pod) and not at(pod, "metadata.deletionTimestamp")
        ):
            self._changed.clear()
            await aio.wait_for_event(self._changed, left)

    @property
    def _present(self) -> dict[str, Json]:
        return {uid: pod for uid, pod in self._pods.objects.items() if uid not in self._pods.gone}

    def _is_certainly_ours(self, pod: Json) -> bool:
        return bool(self._kind.pods) or self._is_owned(pod)

    async def close(self) -> None:
        await asyncio.gather(*(log.close() for log in self._logs.values()))
        self._stack.close()

    async def _list(self) -> None:
        if self._kind.is_pod:
            self._pods.observe(self._owner)
            return
        for labels in self._selectors or [{}]:
            selector = ",".join(f"{label}={value}" for label, value in labels.items())
            # If the list fails, the watch still brings the pods' changes.
            with suppress(ApiError):
                listing = await self._cluster.api.call(
                    "GET", self._collection, [("labelSelector", selector)]
                )
                for pod in listing["items"]:
                    self._pods.observe(pod)

    def _is_owned(self, pod: Json) -> bool:
        """Whether the resource owns the pod, or is the pod."""
        owners = [owner["uid"] for owner in pod["metadata"].get("ownerReferences", ())]
        return self._owner["metadata"]["uid"] in (pod["metadata"]["uid"], *owners)

    def _is_member(self, pod: Json) -> bool:
        """Whether the pod is the resource's, for certain or by a guess."""
        if self._owner is None or read_mark(pod, PROBE_UNTIL):
            return False
        if self._is_owned(pod):
            return True
        own, theirs = self._owner["metadata"], pod["metadata"]
        labels = theirs.get("labels") or {}
        if self._kind.is_pod or theirs["creationTimestamp"] < own["creationTimestamp"]:
            return False
        # A pod that is owned by the same name under another uid belongs to another attempt, whose
        # pods have the same labels.
        owners = {(each["kind"], each["name"]) for each in theirs.get("ownerReferences", ())}
        if (self._kind.name, own["name"]) in owners:
            return False
        if self._kind.pods:
            return any(wanted.items() <= labels.items() for wanted in self._selectors or ())
        # The kind names no labels, so this has to guess. Nearly every operator labels or names its
        # pods after their resource, which is enough if the name is unique to this node. A name that
        # the user chose may be on anything, so then the label's key must also name the kind or its
        # group.
        keys = [key.lower() for key, value in labels.items() if value == own["name"]]
        if self._attempt.names.suffix in own["name"] or self._attempt.meter:
            return bool(keys) or own["name"] in theirs["name"]
        return any(
            word in key
            for key in keys
            for word in (self._kind.name.lower(), self._kind.group)
            if word
        )

    def _is_relevant_event(self, event: Json) -> bool:
        """Whether the event may be about the resource, something named after it, or its pods."""
        about, name = event["involvedObject"], self._manifest["metadata"]["name"]
        if about.get("kind") == "PersistentVolumeClaim" or about.get("name") in self.views:
            return True
        return f"{about.get('name')}-".startswith(f"{name}-")

    def _follow_logs(self, pod: Json, view: PodView, mains: list[str]) -> None:
        """Start to copy the logs of the pod's main containers, and of a container that failed."""
        name = pod["metadata"]["name"]
        blamed = [view.failure.container] if view.failure else []
        meter = self._attempt.meter
        for _, spec in containers_of(pod["spec"]):
            container = spec["name"]
            is_wanted = container in view.with_logs and container in (*mains, *blamed)
            if not is_wanted or (name, container) in self._logs:
                continue
            alone = is_one_pod(self._manifest, self._kind) and mains == [container]
            log = self._logs[name, container] = LogFollower(
                self._cluster.api,
                self._path_of(pod),
                container,
                start_time(container_statuses(pod)[container]) or utc_now(),
                self._attempt.resumable_log,
                self._recorder,
                self._changed,
                label="" if alone else f"[{name}/{container}] ",
            )
            if (
                meter
                and not meter.collector.path
                and container in mains
                and is_primary(meter.collector, pod)
            ):
                log.meter = meter

    def _view_of(self, pod: Json) -> PodView:
        """The pod's view, which is empty if the pod has appeared since the last `update`."""
        return self.views.get(pod["metadata"]["name"], PodView())

    def _path_of(self, pod: Json) -> str:
        return join_path(self._collection, pod["metadata"]["name"])

    def _with_pod_name(self, name: str, found: Facts) -> Facts:
        return found.model_copy(update={"message": f"pod {name}: {found.message}"})

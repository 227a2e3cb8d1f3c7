"""Follows the pods that a resource owns: their history, their logs and metrics, and their removal.

`finder` says which pods those are. Nothing here reads or deletes any other pod.
"""

import asyncio
from contextlib import ExitStack, suppress
from typing import Final

from refloat.common.model import Json, utc_now
from refloat.plan.manifests import containers_of
from refloat.plan.resource_kinds import Kind
from refloat_executor.attempts.context import STOP_GRACE, AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.exec import CommandFailed
from refloat_executor.backends.kubernetes.client.logs import LogFollower
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.labels import NODE_DIGEST, read_mark
from refloat_executor.backends.kubernetes.pods import removal
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.pods.predecessors import mark_as_predecessor
from refloat_executor.backends.kubernetes.pods.status import container_statuses, may_run, start_time
from refloat_executor.backends.kubernetes.resources.finder import PodFinder
from refloat_executor.backends.kubernetes.resources.history import Observation, PodHistory
from refloat_executor.backends.kubernetes.resources.status import is_one_pod
from refloat_executor.backends.kubernetes.transfer.relay import RelayRoute
from refloat_executor.metrics.meter import is_primary

_LOG_TIMEOUT: Final = 20
"""Seconds to wait for the rest of the logs of a resource that has ended."""


class ResourcePods:
    """The pods of one attempt's resource. `changed` is set whenever `update` has work to do.

    `own` follows the resource itself.
    """

    def __init__(
        self,
        cluster: Cluster,
        attempt: AttemptContext,
        manifest: Json,
        kind: Kind,
        recorder: DependencyRecorder,
        own: Follower,
        changed: asyncio.Event,
    ) -> None:
        self._cluster, self._attempt, self._manifest, self._kind = cluster, attempt, manifest, kind
        self._recorder, self._own, self._changed = recorder, own, changed
        self._finder = PodFinder(cluster, manifest, kind, own, changed)
        self._pods: dict[str, PodHistory] = {}
        """By uid, in the order in which they were found."""
        self._logs: dict[tuple[str, str], tuple[str, LogFollower]] = {}
        """The pod's uid and the log's follower, by the names of the pod and the container."""
        self._stack = ExitStack()
        self._measuring = asyncio.Lock()
        self._released: set[str] = set()
        """The uids of the pods whose metrics have been read, and whose helper may exit."""
        self._removed: set[str] = set()
        self._told_unreadable: set[str] = set()

    def start(self) -> None:
        """Start to watch for pods and events. Call it before creating the resource."""
        self._finder.start(self._stack)

    async def update(self, uid: str, *, relist: bool = False, adopted: bool = False) -> Observation:
        """Take the pods' changes, follow the logs of new containers, and return what is known.

        `uid` is the resource's. `adopted` says that another executor followed the pods until now.
        """
        resource, gone = self._own.objects[uid], uid in self._own.gone
        await self._finder.update(resource, relist=relist)
        self._tell_unreadable()
        events = self._finder.events
        for pod, is_gone, before_deletion in list(self._finder.pods()):
            history = self._pods.get(key := pod["metadata"]["uid"])
            if history is None:
                history = PodHistory.of(pod, self._manifest, self._kind, adopted=adopted)
            await self._recorder.note_started_containers(pod, history.mains)
            history.observe(
                pod,
                gone=is_gone,
                events=events,
                before_deletion=before_deletion,
                withheld=self._recorder.withheld,
            )
            self._pods[key] = history
            await self._follow_logs(key, history)
        return Observation(
            resource,
            self._manifest,
            self._kind,
            list(self._pods.values()),
            self._finder.refusals,
            utc_now(),
            gone=gone,
            withheld=self._recorder.withheld,
        )

    async def finish_logs(self, timeout: float = _LOG_TIMEOUT) -> None:
        await asyncio.gather(*(log.finish(timeout) for _, log in self._logs.values()))

    async def measure(self) -> None:
        """Read each pod's metrics file, and release the drain helper of each pod that has ended."""
        if (meter := self._attempt.meter) is None or not meter.collector.path:
            return
        async with self._measuring:
            for uid, pod in list(self._pods.items()):
                view = pod.view
                helper = RelayRoute(self._cluster.api, self.path_of(pod), self._attempt)
                if DRAIN in view.running and uid not in self._released:
                    # After an error, the read is repeated at the pod's next change or on a timer.
                    with suppress(ApiError, CommandFailed):
                        if is_primary(meter.collector, pod.pod):
                            await helper.measure(meter, final=view.ended, source=uid)
                        if view.ended:
                            await helper.release()
                            self._released.add(uid)

    @property
    def has_unread_metrics(self) -> bool:
        """Whether a pod has ended whose metrics file is yet to be read."""
        return any(
            pod.view.ended and (pod.view.drain_pending or DRAIN in pod.view.running)
            for uid, pod in self._pods.items()
            if uid not in self._released
        )

    async def delete_failed(self) -> None:
        """Delete each failed pod that a sidecar keeps alive, so that its Job counts the failure."""
        for uid, pod in self._present.items():
            if pod.failure and pod.is_held_by_sidecar:
                with suppress(ApiError):
                    await self._cluster.delete(self.path_of(pod), uid=uid, grace=1)

    async def remove(self) -> None:
        """Delete the pods, and wait for them.

        The garbage collector would delete them too, but later, and with each pod's own grace
        period.
        """
        removals = []
        for uid, pod in self._present.items():
            if uid not in self._removed:
                self._removed.add(uid)
                grace = STOP_GRACE if pod.view.needs_grace else 1
                removals.append(removal.remove(self._cluster, self.path_of(pod), uid, grace))
        await asyncio.gather(*removals)

    async def mark_running(self) -> None:
        """Label the pods that may still be running, so that the next attempt waits for them."""
        await asyncio.gather(
            *(
                mark_as_predecessor(self._cluster, self._attempt, self.path_of(pod), uid)
                for uid, pod in self._present.items()
                if may_run(pod.pod) and not read_mark(pod.pod, NODE_DIGEST)
            )
        )

    async def close(self) -> None:
        await asyncio.gather(*(log.close() for _, log in self._logs.values()))
        self._stack.close()

    @property
    def _present(self) -> dict[str, PodHistory]:
        return {uid: pod for uid, pod in self._pods.items() if not pod.gone}

    def _tell_unreadable(self) -> None:
        for kind in sorted(self._finder.unreadable - self._told_unreadable):
            self._told_unreadable.add(kind)
            note = (
                f"the executor may not get a {kind}, so it cannot tell whose its pods are, and "
                "neither reads nor judges them. Grant it `get` on that kind"
            )
            self._attempt.resumable_log.write(f"refloat: {note}.\n".encode())
            self._attempt.failure_hints.append(note)
            self._attempt.cacheable = False  # The images that those pods ran are not known.

    async def _follow_logs(self, uid: str, pod: PodHistory) -> None:
        """Start to copy the logs of the pod's main containers, and of a container that failed."""
        blamed = [each.facts.container for each in (pod.failure, pod.crash) if each]
        meter = self._attempt.meter
        for _, spec in containers_of(pod.pod["spec"]):
            container = spec["name"]
            if container not in pod.view.with_logs or container not in (*pod.mains, *blamed):
                continue
            if earlier := self._logs.get((pod.name, container)):
                if earlier[0] == uid or pod.gone:
                    continue
                # A log is asked for by name, so the old follower would copy this pod's log too.
                await earlier[1].finish(0)
            alone = is_one_pod(self._manifest, self._kind) and pod.mains == [container]
            log = LogFollower(
                self._cluster.api,
                self.path_of(pod),
                container,
                start_time(container_statuses(pod.pod)[container]) or utc_now(),
                self._attempt.resumable_log,
                self._recorder,
                self._changed,
                label="" if alone else f"[{pod.name}/{container}] ",
            )
            self._logs[pod.name, container] = uid, log
            if (
                meter
                and not meter.collector.path
                and container in pod.mains
                and is_primary(meter.collector, pod.pod)
            ):
                log.meter = meter

    def path_of(self, pod: PodHistory) -> str:
        return join_path(self._finder.collection, pod.name)

"""What the executor knows of a task's pod: its latest status, its events and its log.

`TaskPod` keeps these up to date from the cluster's watches. It decides nothing: `execution` reads
it to drive the attempt, and `files` reads it to know which helpers can be reached.
"""

import asyncio
import time
from contextlib import ExitStack, closing, suppress
from typing import Final

from refloat.common import aio
from refloat.common.model import Json
from refloat.plan.manifests import select, version_of
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.logs import LogFollower
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.pods import removal
from refloat_executor.backends.kubernetes.pods.manifest import (
    MAIN,
)
from refloat_executor.backends.kubernetes.pods.queue import QueueFollower
from refloat_executor.backends.kubernetes.pods.status import (
    PodView,
    read_pod,
)

_GONE_CHECK_INTERVAL: Final = 3
"""Seconds between direct reads of a deleted pod, in case the watch is behind."""


class TaskPod:
    """The pod of one attempt. Call `follow` first, and then `create` or `find`."""

    path: str
    recorder: DependencyRecorder

    def __init__(self, cluster: Cluster, attempt: AttemptContext) -> None:
        self._cluster, self._attempt = cluster, attempt
        self._mains = (MAIN, *attempt.task.peers)
        self.uid: str | None = None
        """None until the pod has been created or found."""
        self.log: LogFollower | None = None
        """None until the main container has started."""
        self.changed = asyncio.Event()
        """Set when the pod changes, when it gets an event, and when its log ends."""
        self._pods = Follower(self.changed)
        self._events = Follower(self.changed)
        self._give_up_at: float | None = None
        self._stack = ExitStack()
        self._queue = self._stack.enter_context(closing(QueueFollower(cluster, self.changed)))

    def follow(self, manifest: Json) -> None:
        """Start to watch the pod that `manifest` describes, which need not exist yet."""
        cluster, name = self._cluster, manifest["metadata"]["name"]
        collection = cluster.core_collection("pods", manifest)
        self.path = join_path(collection, name)
        kind = cluster.config.current.kind_of(manifest)
        self.recorder = DependencyRecorder(cluster, self._attempt, manifest, kind)
        pods = cluster.watch(collection, cluster.installation_selector)
        self._stack.enter_context(pods.following(self._pods, [name]))
        # Only a volume claim's own events say why its volume cannot be provisioned.
        claims = select(manifest, "spec.volumes.*.persistentVolumeClaim")
        claim_names = [claim.get("claimName", "") for _, claim in claims]
        events = cluster.watch(cluster.core_collection("events", manifest))
        self._stack.enter_context(events.following(self._events, [name, *claim_names]))

    async def create(self, manifest: Json) -> None:
        self.uid = self._pods.observe(await self._cluster.create(self._attempt, manifest))

    async def find(self) -> bool:
        """Look for a pod that was created earlier, and return whether it exists."""
        if pod := await retry_api_call(lambda: self._cluster.get(self.path)):
            self.uid = self._pods.observe(pod)
        return pod is not None

    async def close(self) -> None:
        if self.log:
            await self.log.close()
        self._stack.close()

    @property
    def latest(self) -> Json:
        """The newest version of the pod that has been seen, even if the pod is gone."""
        return self._pods.objects[self.uid or ""]

    @property
    def view(self) -> PodView:
        """What the latest status means. A pod that is overdue is read as one that is gone."""
        pod = self.latest
        if self._give_up_at is None and pod["metadata"].get("deletionTimestamp"):
            grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
            self._give_up_at = time.monotonic() + grace + removal.NODE_ANSWER_TIMEOUT
        return read_pod(
            pod,
            gone=self.is_gone or self.is_overdue,
            mains=self._mains,
            events=sorted(self._events.objects.values(), key=version_of),
            before_deletion=self._pods.before_deletion.get(self.uid or ""),
            withheld=self.recorder.withheld,
        )

    @property
    def has_started(self) -> bool:
        return self.log is not None

    @property
    def is_gone(self) -> bool:
        return self.uid in self._pods.gone

    @property
    def is_overdue(self) -> bool:
        """Whether the pod was deleted, and its cluster node has not confirmed the end in time.

        A deleted pod on a lost cluster node stays for ever, so the wait for it needs a limit.
        """
        return self._give_up_at is not None and time.monotonic() > self._give_up_at

    async def update(self) -> PodView:
        """Return the current view, and start to copy the log if the task has started.

        The secrets of each new container are read first, so that the mask has them before the log
        does.
        """
        while await self.recorder.note_started_containers(self.latest, self._mains):
            pass  # The pod may have changed again while its secrets were read.
        view = self.view
        view.trouble = view.trouble and await self._queue.explain(view.trouble, self.latest)
        self._follow_log(view)
        return view

    def _follow_log(self, view: PodView) -> None:
        attempt = self._attempt
        if view.started_at and MAIN in view.with_logs and self.log is None:
            self.log = LogFollower(
                self._cluster.api,
                self.path,
                MAIN,
                view.started_at,
                attempt.resumable_log,
                self.recorder,
                self.changed,
            )
            if attempt.meter and not attempt.meter.collector.path:
                self.log.meter = attempt.meter

    async def wait_for_change(self, timeout: float) -> None:
        self.changed.clear()
        await aio.wait_for_event(self.changed, timeout)

    async def pause_until_gone(self, delay: float) -> None:
        """The `pause` for `removal.remove`, which ends as soon as the watch sees the pod go."""
        if self.is_gone:
            await asyncio.sleep(delay)
        with suppress(TimeoutError):
            async with asyncio.timeout(_GONE_CHECK_INTERVAL):
                while not self.is_gone:
                    await self.wait_for_change(_GONE_CHECK_INTERVAL)

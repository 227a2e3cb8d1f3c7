"""A task as a pod: creates it, follows it, moves its files, and removes it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Final, TypeVar

from refloat import aio
from refloat.events import Facts, Stage
from refloat.manifests import select
from refloat.model import Json, utc_now
from refloat_executor.attempt import STOP_GRACE, Attempt
from refloat_executor.checkpoints import Checkpoints
from refloat_executor.failures import Failed, facts
from refloat_executor.kubernetes import removal
from refloat_executor.kubernetes.api import ApiError, patiently
from refloat_executor.kubernetes.cluster import Cluster, below
from refloat_executor.kubernetes.direct import Direct
from refloat_executor.kubernetes.exec import CommandFailed
from refloat_executor.kubernetes.logs import LogFollower
from refloat_executor.kubernetes.manifest import DRAIN, FILL, MAIN, ROOT, is_direct, pod_manifest
from refloat_executor.kubernetes.ownership import marked
from refloat_executor.kubernetes.relay import Relay
from refloat_executor.kubernetes.status import PodView, keep_pull_error, read_pod
from refloat_executor.kubernetes.watch import Follower, version

T = TypeVar("T")

_LOG_PATIENCE: Final = 60
_LATE_EVIDENCE: Final = 1
_CHECKPOINT_GRACE: Final = 30
_SILENT_NODE: Final = 30
_REFUSALS: Final = 6
_LOOK_EVERY: Final = 3


class TaskPod:
    _path: str
    _route: Relay

    def __init__(self, cluster: Cluster, attempt: Attempt) -> None:
        self._cluster, self._attempt = cluster, attempt
        self._stack = ExitStack()
        self._changed = asyncio.Event()
        self._pods, self._events = Follower(self._changed), Follower(self._changed)
        self._checkpoints = Checkpoints(attempt, lambda *key: self._route.upload_checkpoint(*key))
        self._log: LogFollower | None = None
        self._uid: str | None = None
        self._give_up_at: float | None = None
        self._outputs: dict[str, Json] | None = None
        self._released = False

    async def run(self) -> dict[str, Json]:
        if not self._attempt.launched:
            self._attempt.inspect(self._cluster.inspector, on_cluster=True)
        manifest = await self._prepare()
        self._uid = self._pods.offer(await self._cluster.create(self._attempt, manifest))
        return await self._see_through()

    async def adopt(self) -> dict[str, Json]:
        if not await self._find():
            message = "the executor died, and the attempt's pod is not there"
            raise Failed(facts("run", "ExecutorLost", message))
        if started_at := self._view.started_at:
            await self._attempt.started(started_at)
        return await self._see_through()

    async def remove(self) -> None:
        with suppress(Failed):  # A task that cannot be rendered has no pod.
            if self._attempt.launched and (self._uid or await self._find()):
                await self._remove()

    async def measure(self, *, final: bool) -> None:
        if (meter := self._attempt.meter) is None or self._log is None:
            return
        if meter.collector.path is None:
            await asyncio.to_thread(meter.read_local, self._attempt.log)
        elif final and self._view.ended:
            await self._until_drain_starts()
            await self._through(DRAIN, "collect", lambda: self._route.measure(meter, final=True))
        else:
            await self._route.measure(meter, final=False)

    async def close(self) -> None:
        await self._checkpoints.stop()
        if self._log:
            await self._log.close()
        self._stack.close()

    async def _prepare(self) -> Json:
        attempt, cluster = self._attempt, self._cluster
        settings, launch = attempt.workplace.settings, attempt.render(ROOT)
        if attempt.task.checkpoint_every and (saved := await self._checkpoints.latest()):
            launch.inputs["checkpoint"] = saved
        pod = pod_manifest(attempt.request, launch, settings, cluster.config.current.spot)
        name, pods = attempt.names.label, cluster.core("pods", pod)
        self._launch, self._path = launch, below(pods, name)
        route = Direct if is_direct(attempt.task, launch, settings) else Relay
        self._route = route(cluster.api, self._path, attempt)
        claims = [
            c.get("claimName", "") for _, c in select(pod, "spec.volumes.*.persistentVolumeClaim")
        ]
        self._stack.enter_context(cluster.watch(pods, cluster.ours).following(self._pods, [name]))
        events = cluster.watch(cluster.core("events", pod))
        self._stack.enter_context(events.following(self._events, [name, *claims]))
        return marked(pod, attempt.request, cluster.installation)

    async def _find(self) -> bool:
        await self._prepare()
        if pod := await patiently(lambda: self._cluster.get(self._path)):
            self._uid = self._pods.offer(pod)
        return pod is not None

    @property
    def _view(self) -> PodView:
        pod = self._pods.objects[self._uid or ""]
        if self._give_up_at is None and pod["metadata"].get("deletionTimestamp"):
            grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
            self._give_up_at = time.monotonic() + grace + _SILENT_NODE
        gone = self._uid in self._pods.gone or self._is_overdue
        return read_pod(pod, gone=gone, events=sorted(self._events.objects.values(), key=version))

    @property
    def _is_overdue(self) -> bool:
        """A deleted pod on a node that is lost never ends."""
        return self._give_up_at is not None and time.monotonic() > self._give_up_at

    async def _see_through(self) -> dict[str, Json]:
        attempt = self._attempt
        view = await self._follow()
        attempt.finished_at = utc_now()
        if view.failure and view.failure.exit_code == 137 and view.failure.reason == "Error":
            await self._change(_LATE_EVIDENCE)
            view = self._view
        if self._log:
            await self._log.finish(_LOG_PATIENCE)
        await self._checkpoints.stop()
        try:
            return await self._conclude(view)
        except Failed:
            if attempt.task.checkpoint_every:
                await self._until_drain_starts()
                await self._save_checkpoint()
            raise

    async def _follow(self) -> PodView:
        filled = warned = False
        while True:
            self._changed.clear()
            await self._note_progress(view := self._view)
            if view.ended:
                return view
            ending = view.taken and DRAIN in view.running and not self._released
            if FILL in view.running and not filled:
                await self._through(FILL, "prepare", lambda: self._route.fill(self._launch))
                filled = True
            elif ending and (self._log is None or self._log.closed):
                await self._rescue()
            elif ending and not warned:  # In case it is killed before it ends by itself.
                warned = True
                await self._save_checkpoint()
            else:
                await aio.wait_briefly(self._changed, 5 if view.taken else 3600)

    async def _note_progress(self, view: PodView) -> None:
        attempt = self._attempt
        if view.started_at and self._log is None:
            file = self._stack.enter_context(attempt.log.open("wb"))
            self._log = LogFollower(self._cluster.api, self._path, MAIN, file, self._changed)
            if attempt.task.checkpoint_every:
                self._checkpoints.start()
        if view.started_at and attempt.started_at is None:
            # By this machine's clock: the node's may differ, and it tells only whole seconds.
            await attempt.started(
                utc_now() - ((view.finished_at or view.started_at) - view.started_at)
            )
        if view.trouble:
            await attempt.wait(keep_pull_error(attempt.waiting_for, view.trouble))
        else:
            await attempt.unblocked()

    async def _conclude(self, view: PodView) -> dict[str, Json]:
        """An exit with 0 that is in doubt stands only if the task also wrote a complete result."""
        task = self._attempt.task
        if view.failure and view.failure.exit_code != 0:
            raise Failed(view.failure)
        doubt: Facts | None = view.failure or (
            view.taken if view.obeyed or task.checkpoint_every else None
        )
        if doubt and all(output.optional for output in task.outputs.values()):
            raise Failed(doubt)
        try:
            return await self._collect() if task.outputs else {}
        except Failed as failure:
            raise Failed(doubt or self._view.taken or failure.facts) from None

    async def _until_drain_starts(self) -> None:
        """A short task can end before its helper has started."""
        while self._view.drain_pending:
            await self._change(5)

    async def _collect(self) -> dict[str, Json]:
        await self._until_drain_starts()
        if self._outputs is None:
            self._outputs = await self._through(
                DRAIN, "collect", lambda: self._route.collect(releasing=not self._view.taken)
            )
        if self._outputs is None:
            message = f"the container {DRAIN} is not running, so the outputs cannot be read"
            raise Failed(facts("collect", "HelperFailed", message))
        return self._outputs

    async def _rescue(self) -> None:
        """The pod is going, and its status stands still until the helper ends. Save it all."""
        if self._log:
            await self._log.finish(2)
            await self._checkpoints.stop()
            await self._save_checkpoint()
        if self._log and self._attempt.task.outputs:
            with suppress(ApiError, Failed):
                self._outputs = await self._route.collect()
        await self._release()

    async def _save_checkpoint(self) -> None:
        reachable = self._log and DRAIN in self._view.running and not self._released
        if self._attempt.task.checkpoint_every and reachable:
            await self._checkpoints.save()

    async def _release(self) -> None:
        if DRAIN in self._view.running and not self._released:
            with suppress(ApiError, CommandFailed, TimeoutError):  # Then it is killed in the end.
                await asyncio.wait_for(self._route.release(), 5)
        self._released = True

    async def _remove(self) -> None:
        view, grace = self._view, STOP_GRACE
        if self._attempt.task.checkpoint_every and self._log and not view.ended:
            await self._save_checkpoint()
            grace = _CHECKPOINT_GRACE
            await self._cluster.delete(self._path, uid=self._uid, grace=grace)
            while not self._log.closed and not self._view.ended:
                await self._change(1)
            await self._save_checkpoint()
        await self._release()
        if self._is_overdue or (view.trouble and not view.running):
            grace = 0  # Nothing is there to end, and a hopeless task is to fail at once.
        if view.ended:  # What is left is no part of the result, and nobody waits for it.
            grace = min(grace, 1)
        await removal.remove(self._cluster, self._path, self._uid, grace, self._until_gone)
        if self._log and not view.ended:
            await self._log.finish(2)

    async def _until_gone(self, at_least: float) -> None:
        if self._uid in self._pods.gone:
            await asyncio.sleep(at_least)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_EVERY):
                while self._uid not in self._pods.gone:
                    await self._change(_LOOK_EVERY)

    async def _through(
        self, helper: str, stage: Stage, move: Callable[[], Awaitable[T]]
    ) -> T | None:
        """None if the helper ended before the files were moved."""
        refusals = 0
        while helper in self._view.running:
            try:
                return await move()
            except ApiError as error:
                # An outage is ridden out however long it lasts; the files are safe in the pod.
                refusals += not error.may_pass or error.reason == "ExecFailed"
                if refusals == _REFUSALS:
                    reason = facts(stage, "RelayFailed", error.message, http_status=error.status)
                    raise Failed(reason) from None
            await self._change(1 + refusals)
        return None

    async def _change(self, patience: float) -> None:
        self._changed.clear()
        await aio.wait_briefly(self._changed, patience)

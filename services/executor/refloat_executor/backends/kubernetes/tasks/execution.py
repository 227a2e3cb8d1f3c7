"""A task as a pod: creates it, follows it, moves its files, and removes it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Final, TypeVar

from refloat.common import aio
from refloat.common.model import Json, utc_now
from refloat.common.values import is_artifact
from refloat.plan.manifests import select
from refloat.protocol.events import Stage
from refloat_executor.attempts.checkpoints import Checkpoints
from refloat_executor.attempts.context import STOP_GRACE, AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.exec import CommandFailed
from refloat_executor.backends.kubernetes.client.logs import LogFollower
from refloat_executor.backends.kubernetes.client.watch import Follower, version_of
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.labels import with_marks
from refloat_executor.backends.kubernetes.pods import removal
from refloat_executor.backends.kubernetes.pods.manifest import (
    DRAIN,
    FILL,
    MAIN,
    ROOT,
    is_direct,
    pod_manifest,
)
from refloat_executor.backends.kubernetes.pods.predecessors import wait_for_predecessors
from refloat_executor.backends.kubernetes.pods.status import (
    PodView,
    keep_pull_error,
    may_run,
    read_pod,
)
from refloat_executor.backends.kubernetes.transfer.direct import DirectRoute
from refloat_executor.backends.kubernetes.transfer.relay import RelayRoute
from refloat_executor.failures import Failed, facts

T = TypeVar("T")

_LOG_TIMEOUT: Final = 60
_LATE_EVIDENCE: Final = 1
_CHECKPOINT_GRACE: Final = 30
_SALVAGE_TIMEOUT: Final = 40
"""How long a stop may be put off for the sake of what the task has written."""
_FORCED_GRACE: Final = 3
"""A kubelet that learns of a forced delete gives the containers 2 s."""
_REFUSALS: Final = 6
_LOOK_EVERY: Final = 3


class TaskExecution:
    _path: str
    _route: RelayRoute
    _recorder: DependencyRecorder

    def __init__(self, cluster: Cluster, attempt: AttemptContext) -> None:
        self._cluster, self._attempt = cluster, attempt
        self._stack = ExitStack()
        self._changed = asyncio.Event()
        self._pods, self._events = Follower(self._changed), Follower(self._changed)
        self._checkpoints = Checkpoints(attempt, lambda *key: self._route.upload_checkpoint(*key))
        self._log: LogFollower | None = None
        self._uid: str | None = None
        self._give_up_at: float | None = None
        self._released = self._concluded = False

    async def run(self) -> dict[str, Json]:
        if not self._attempt.launched:
            self._attempt.inspect(self._cluster.validator, on_cluster=True)
        manifest = await self._prepare()
        await wait_for_predecessors(self._cluster, self._attempt, manifest)
        await self._recorder.read_before_create()
        self._uid = self._pods.observe(await self._cluster.create(self._attempt, manifest))
        return await self._follow_to_end()

    async def adopt(self) -> dict[str, Json]:
        if not await self._find():
            message = "the executor died, and the attempt's pod is not there"
            raise Failed(facts("run", "ExecutorLost", message))
        if started_at := self._view.started_at:
            await self._attempt.started(started_at)
        return await self._follow_to_end()

    async def remove(self) -> None:
        with suppress(Failed):  # A task that cannot be rendered has no pod.
            if self._attempt.launched and (self._uid or await self._find()):
                await self._remove()

    async def measure(self, *, final: bool) -> None:
        """Metrics in the log need no reading here: the meter listens to it, before the mask."""
        if (meter := self._attempt.meter) is None or self._log is None:
            return
        try:
            if meter.collector.path and final and self._view.ended:
                await self._until_drain_starts()
                await self._through(
                    DRAIN, "collect", partial(self._route.measure, meter, final=True)
                )
            elif meter.collector.path:
                await self._route.measure(meter, final=False)
        finally:
            if final:
                self._recorder.withhold_last_lines()

    async def close(self) -> None:
        await self._checkpoints.stop()
        if self._log:
            await self._log.close()
        self._stack.close()

    async def _prepare(self) -> Json:
        attempt, cluster = self._attempt, self._cluster
        settings, launch = attempt.executor.settings, attempt.render(ROOT)
        if attempt.task.checkpoint_every and (saved := await self._checkpoints.latest()):
            launch.inputs["checkpoint"] = saved
        pod = pod_manifest(attempt.request, launch, settings, cluster.config.current.spot)
        name, pods = attempt.names.label, cluster.core_collection("pods", pod)
        self._launch, self._path = launch, join_path(pods, name)
        self._recorder = DependencyRecorder(
            cluster, attempt, pod, cluster.config.current.kind_of(pod)
        )
        route = DirectRoute if is_direct(attempt.task, launch, settings) else RelayRoute
        self._route = route(cluster.api, self._path, attempt)
        claims = [
            c.get("claimName", "") for _, c in select(pod, "spec.volumes.*.persistentVolumeClaim")
        ]
        self._stack.enter_context(
            cluster.watch(pods, cluster.installation_selector).following(self._pods, [name])
        )
        events = cluster.watch(cluster.core_collection("events", pod))
        self._stack.enter_context(events.following(self._events, [name, *claims]))
        return with_marks(pod, attempt.request, cluster.installation)

    async def _find(self) -> bool:
        await self._prepare()
        if pod := await retry_api_call(lambda: self._cluster.get(self._path)):
            self._uid = self._pods.observe(pod)
        return pod is not None

    @property
    def _pod(self) -> Json:
        return self._pods.objects[self._uid or ""]

    @property
    def _view(self) -> PodView:
        pod = self._pod
        if self._give_up_at is None and pod["metadata"].get("deletionTimestamp"):
            grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
            self._give_up_at = time.monotonic() + grace + removal.NODE_ANSWER_TIMEOUT
        return read_pod(
            pod,
            gone=self._uid in self._pods.gone or self._is_overdue,
            events=sorted(self._events.objects.values(), key=version_of),
            before_deletion=self._pods.before_deletion.get(self._uid or ""),
            withheld=self._recorder.withheld,
        )

    @property
    def _is_overdue(self) -> bool:
        """A deleted pod on a node that is lost never ends."""
        return self._give_up_at is not None and time.monotonic() > self._give_up_at

    async def _follow_to_end(self) -> dict[str, Json]:
        attempt = self._attempt
        view = await self._follow()
        attempt.finished_at = utc_now()
        if view.failure and view.failure.exit_code == 137 and view.failure.reason == "Error":
            await self._change(_LATE_EVIDENCE)
            view = self._view
        await self._recorder.refresh(older_than=0)
        await self._recorder.record(self._pod)
        if self._log:
            await self._log.finish(_LOG_TIMEOUT)
        await self._checkpoints.stop()
        self._concluded = True
        try:
            return await self._conclude(view)
        except Failed as failure:
            if self._log:
                await self._until_drain_starts()
                await self._save_checkpoint()
            if failure.facts.reason != "RelayFailed":
                await self._salvage()
            if may_run(self._pod):
                # A sidecar is still running, or nobody saw the end. The attempt is not over, so
                # its failure is reported only after its pod has been removed.
                attempt.finished_at = None
            raise

    async def _follow(self) -> PodView:
        filled = warned = False
        while True:
            self._changed.clear()
            await self._note_progress(view := await self._look())
            if view.ended:
                return view
            ending = view.taken and DRAIN in view.running and not self._released
            if FILL in view.running and not filled:
                await self._through(FILL, "prepare", lambda: self._route.fill(self._launch))
                filled = True
            elif ending and (self._log is None or self._log.container_ended):
                await self._rescue()
            elif ending and not warned:  # In case it is killed before it ends by itself.
                warned = True
                await self._save_checkpoint()
            else:
                await aio.wait_for_event(self._changed, 5 if view.taken else 3600)

    async def _look(self) -> PodView:
        """The pod as it is now. Once the task has started, its log is followed from here on."""
        while await self._recorder.note_started_containers(self._pod, [MAIN]):
            pass  # The pod may have changed again while its secrets were read.
        attempt, view = self._attempt, self._view
        if view.started_at and self._log is None:
            file = self._stack.enter_context(attempt.log.open("wb"))
            self._log = LogFollower(
                self._cluster.api, self._path, MAIN, file, self._recorder, self._changed
            )
            if attempt.meter and not attempt.meter.collector.path:
                self._log.listener = partial(attempt.meter.take, MAIN)
        return view

    async def _note_progress(self, view: PodView) -> None:
        attempt = self._attempt
        if view.started_at and attempt.task.checkpoint_every:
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
        """Outputs do not prove that the work is done: a trainer may save on SIGTERM."""
        if failure := view.failure or (view.taken if view.obeyed else None):
            raise Failed(failure)
        try:
            return await self._collect() if self._attempt.task.outputs else {}
        except Failed as error:
            found = self._view.taken or error.facts
            if (
                self._recorder.withheld and found.reason == "OutputInvalid"
            ):  # It may quote the value.
                found.message = (
                    f"an output is not valid. Why is withheld: {self._recorder.withheld}"
                )
            raise Failed(found) from None

    async def _until_drain_starts(self) -> None:
        """A short task can end before its helper has started."""
        while self._view.drain_pending:
            await self._change(5)

    async def _collect(self) -> dict[str, Json]:
        await self._until_drain_starts()
        outputs = await self._through(
            DRAIN, "collect", lambda: self._route.collect(releasing=not self._view.taken)
        )
        if outputs is None:
            message = f"the container {DRAIN} is not running, so the outputs cannot be read"
            raise Failed(facts("collect", "HelperFailed", message))
        return outputs

    async def _rescue(self) -> None:
        """The pod is going, and its status stands still until the helper ends. Save it all."""
        if self._log:
            await self._log.finish(2)
            await self._checkpoints.stop()
            await self._save_checkpoint()
        await self._salvage()
        await self._release()

    @property
    def _can_save(self) -> bool:
        """Whether the task has started, and its files can still be reached."""
        view = self._view
        lost = view.trouble and view.trouble.reason == "NodeLost"
        return bool(self._log and DRAIN in view.running and not self._released and not lost)

    async def _save_checkpoint(self) -> None:
        if self._attempt.task.checkpoint_every and self._can_save:
            await self._checkpoints.save()

    async def _salvage(self, timeout: float | None = None) -> None:
        """What an earlier call saved stands, unless this one gets something newer."""
        attempt = self._attempt
        if not attempt.task.outputs or not self._can_save:
            return
        earlier, attempt.salvaged = attempt.salvaged, {}
        try:
            async with asyncio.timeout(timeout):
                await self._route.salvage()
        except (ApiError, OSError) as error:  # A TimeoutError is one of the latter.
            if not earlier:
                why = str(error) or "copying it took too long"
                attempt.remarks.append(f"what it wrote could not be saved: {why}")
        finally:
            saved = attempt.salvaged or earlier
            # A value goes into the journal, and may hold a secret that the mask does not know.
            attempt.salvaged = {
                name: each
                for name, each in saved.items()
                if is_artifact(each) or not self._recorder.withheld
            }

    async def _release(self) -> None:
        if DRAIN in self._view.running and not self._released:
            with suppress(ApiError, CommandFailed, TimeoutError):  # Then it is killed in the end.
                await asyncio.wait_for(self._route.release(), 5)
        self._released = True

    async def _remove(self) -> None:
        view, grace = await self._look(), STOP_GRACE
        await self._recorder.record(self._pod)
        if not self._concluded and self._can_save:
            grace = _CHECKPOINT_GRACE if self._attempt.task.checkpoint_every else STOP_GRACE
            await self._stop_and_save(grace)
        await self._release()
        if view.ended or (view.trouble and not view.running):
            grace = 1  # What is left is no part of the result, and nobody waits for it.
        if self._uid in self._pods.gone and may_run(self._pod):
            await asyncio.sleep(_FORCED_GRACE)
        elif not self._is_overdue:  # An overdue pod has been deleted, and waited for.
            await removal.remove(self._cluster, self._path, self._uid, grace, self._until_gone)
        if self._log and not self._concluded:
            await self._log.finish(2)

    async def _stop_and_save(self, grace: int) -> None:
        """Save twice: a task may write on SIGTERM, or ignore it and be killed with its helper."""
        assert self._log is not None
        await self._save_checkpoint()
        await self._salvage(_SALVAGE_TIMEOUT)
        if self._view.ended:
            return
        with suppress(ApiError):  # The removal that follows reports a refusal.
            await self._cluster.delete(self._path, uid=self._uid, grace=grace)
            killed_at = time.monotonic() + grace
            while (
                not self._log.container_ended
                and not self._view.ended
                and time.monotonic() < killed_at
            ):
                await self._change(1)
            if time.monotonic() < killed_at:
                await self._save_checkpoint()
                await self._salvage(killed_at - time.monotonic())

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
                refusals += not error.is_temporary or error.reason == "ExecFailed"
                if refusals == _REFUSALS:
                    reason = facts(stage, "RelayFailed", error.message, http_status=error.status)
                    raise Failed(reason) from None
            await self._change(1 + refusals)
        return None

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        await aio.wait_for_event(self._changed, timeout)

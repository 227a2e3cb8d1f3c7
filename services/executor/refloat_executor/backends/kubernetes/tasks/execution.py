"""Runs one attempt of a task as a pod, from creating the pod to removing it.

The executor creates the pod, sends the inputs while the fill helper runs, waits for the main
container to end, and reads the outputs through the drain helper. The pod's name is derived from the
attempt, so another executor can adopt the pod at any of these points.

When an attempt fails, is stopped or is evicted, its checkpoint and what it has written to its
outputs are saved before the pod goes, as long as the drain helper can still be reached.
"""

import asyncio
import time
from contextlib import suppress
from typing import Final

from refloat.common import aio
from refloat.common.model import Json, utc_now
from refloat_executor.attempts.checkpoints import add_latest_checkpoint
from refloat_executor.attempts.context import STOP_GRACE, AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.labels import with_marks
from refloat_executor.backends.kubernetes.pods import admission, removal
from refloat_executor.backends.kubernetes.pods.manifest import (
    DRAIN,
    FILL,
    ROOT,
    pod_manifest,
)
from refloat_executor.backends.kubernetes.pods.predecessors import wait_for_predecessors
from refloat_executor.backends.kubernetes.pods.status import (
    PodView,
    keep_pull_error,
    may_run,
)
from refloat_executor.backends.kubernetes.tasks.entrypoints import Entrypoints
from refloat_executor.backends.kubernetes.tasks.files import TaskFiles
from refloat_executor.backends.kubernetes.tasks.pod import TaskPod
from refloat_executor.failures import Failed, facts

_LOG_TIMEOUT: Final = 60
"""Seconds to wait for the rest of the log of a task that has ended."""
_LATE_EVIDENCE_DELAY: Final = 1
"""Seconds to wait after an unexplained SIGKILL, in case the next status gives its reason."""
CHECKPOINT_GRACE: Final = 30
"""Seconds between SIGTERM and SIGKILL for a task that may have a checkpoint to write."""
_SALVAGE_TIMEOUT: Final = 40
"""Seconds for which a stop may be delayed in order to save what the task has written."""
_FORCED_GRACE: Final = 3
"""Seconds to wait after a forced delete. A kubelet that learns of one gives the containers 2 s."""


class TaskExecution:
    """The `Execution` of a task."""

    def __init__(self, cluster: Cluster, attempt: AttemptContext, entrypoints: Entrypoints) -> None:
        self._cluster, self._attempt, self._entrypoints = cluster, attempt, entrypoints
        self._pod = TaskPod(cluster, attempt)
        self._files = TaskFiles(cluster, attempt, self._pod)
        self._concluded = False
        """Whether the task's end has been handled, which leaves `remove` nothing to save."""

    async def run(self) -> dict[str, Json]:
        if not self._attempt.launched:
            self._attempt.validate(self._cluster.validator, on_cluster=True)
        manifest = await self._prepare()
        await self._entrypoints.complete(manifest, self._attempt)
        await wait_for_predecessors(self._cluster, self._attempt, manifest)
        await fit_task_to_namespace(self._cluster, self._attempt, manifest)
        await self._pod.recorder.read_before_create()
        await self._pod.create(manifest)
        return await self._run_to_end()

    async def adopt(self) -> dict[str, Json]:
        if not await self._find():
            message = "the executor died, and the attempt's pod is not there"
            raise Failed(facts("run", "ExecutorLost", message))
        if started_at := self._pod.view.started_at:
            await self._attempt.report_started(started_at)
        return await self._run_to_end()

    async def remove(self) -> None:
        with suppress(Failed):  # A task that cannot be rendered has no pod.
            if self._attempt.launched and (self._pod.uid or await self._find()):
                await self._remove()

    async def measure(self, *, final: bool) -> None:
        if (meter := self._attempt.meter) is None or self._pod.log is None:
            return
        try:
            # Metrics that are printed need no reading: the meter listens to the unmasked log.
            if meter.collector.path:
                await self._files.measure(meter, final=final)
        finally:
            if final:
                self._pod.recorder.withhold_last_lines()

    async def close(self) -> None:
        await self._files.checkpoints.stop()
        await self._pod.close()

    async def _prepare(self) -> Json:
        """Build the pod's manifest and start to watch for the pod. This creates nothing."""
        attempt, cluster = self._attempt, self._cluster
        launch = attempt.render(ROOT)
        await add_latest_checkpoint(attempt, launch)
        manifest = pod_manifest(
            attempt.request, launch, attempt.executor.pod_settings, cluster.config.current.spot
        )
        self._pod.follow(manifest)
        self._files.choose_route(launch)
        return with_marks(manifest, attempt.request, cluster.installation)

    async def _find(self) -> bool:
        await self._prepare()
        return await self._pod.find()

    async def _run_to_end(self) -> dict[str, Json]:
        """Wait for the task to end and return its outputs, or save its files and raise Failed."""
        attempt, pod, files = self._attempt, self._pod, self._files
        view = await self._wait_until_ended()
        attempt.finished_at = utc_now()
        if view.failure and view.failure.exit_code == 137 and view.failure.reason == "Error":
            await pod.wait_for_change(_LATE_EVIDENCE_DELAY)
            view = pod.view
        await pod.recorder.refresh(older_than=0)
        await pod.recorder.record(pod.latest)
        if pod.log:
            await pod.log.finish(_LOG_TIMEOUT)
        await files.checkpoints.stop()
        self._concluded = True
        try:
            return await self._outputs(view)
        except Failed as failure:
            if pod.log:
                await files.wait_for_drain_helper()
                await files.save_checkpoint()
            if failure.facts.reason != "RelayFailed":
                await files.salvage()
            if may_run(pod.latest):
                # A sidecar is still running, or nobody saw the end. Without `finished_at`, the
                # runner removes the pod before it reports the failure.
                attempt.finished_at = None
            raise

    async def _wait_until_ended(self) -> PodView:
        """React to each change of the pod until the main container has ended."""
        pod, files = self._pod, self._files
        filled = saved_early = False
        while True:
            pod.changed.clear()
            view = await pod.update()
            await self._report_progress(view)
            if view.ended:
                return view
            is_terminating = view.disruption and DRAIN in view.running and not files.released
            if FILL in view.running and not filled:
                await files.fill()
                filled = True
            elif is_terminating and (pod.log is None or pod.log.container_ended):
                await self._save_and_release()
            elif is_terminating and not saved_early:
                # The task may not exit on SIGTERM, and is then killed together with the helper.
                saved_early = True
                await files.save_checkpoint()
            else:
                # A deleted pod becomes overdue without any change, so it has to be polled.
                await aio.wait_for_event(pod.changed, 5 if view.disruption else 3600)

    async def _report_progress(self, view: PodView) -> None:
        """Tell the scheduler when the task has started, and what it is waiting for."""
        attempt = self._attempt
        if view.started_at and attempt.task.checkpoint_every:
            self._files.checkpoints.start()
        if view.started_at and attempt.started_at is None:
            # The start is given by this machine's clock. The cluster node's clock may differ, and
            # a status has only whole seconds.
            duration = (view.finished_at or view.started_at) - view.started_at
            await attempt.report_started(utc_now() - duration)
        if view.trouble:
            await attempt.report_waiting(keep_pull_error(attempt.waiting_for, view.trouble))
        else:
            await attempt.report_unblocked()

    async def _outputs(self, view: PodView) -> dict[str, Json]:
        """Return the outputs of a task that has ended, or raise Failed.

        A task that may have been cut short fails even if it exited with 0 and wrote its outputs,
        because a trainer may save an unfinished model on SIGTERM.
        """
        if view.failure:
            raise Failed(view.failure)
        if view.disruption and view.may_be_cut_short:
            raise Failed(view.disruption)
        try:
            handed_on = await self._files.hand_on_checkpoint()
            return (await self._files.collect() if self._attempt.task.outputs else {}) | handed_on
        except Failed as error:
            raise Failed(self._files.explain(error.facts)) from None

    async def _save_and_release(self) -> None:
        """Save everything from a terminating pod, and then let its drain helper exit.

        The kubelet reports no status while it terminates a pod, so the exit code arrives only after
        the helper has exited.
        """
        if self._pod.log:
            await self._pod.log.finish(2)
            await self._files.checkpoints.stop()
            await self._files.save_checkpoint()
        await self._files.salvage()
        await self._files.release()

    async def _remove(self) -> None:
        pod, files = self._pod, self._files
        view = await pod.update()
        await pod.recorder.record(pod.latest)
        grace = STOP_GRACE
        if not self._concluded and files.can_save:
            if self._attempt.task.checkpoint_every:
                grace = CHECKPOINT_GRACE
            await self._stop_and_save(grace)
        await files.release()
        if not view.needs_grace:
            grace = 1
        if pod.is_gone and may_run(pod.latest):  # Someone deleted it by force.
            await asyncio.sleep(_FORCED_GRACE)
        elif not pod.is_overdue:  # An overdue pod has already been deleted, and waited for.
            # A kubelet takes seconds to take down even a pod whose task has ended. That needs
            # nothing more of the executor, so it must not hold up the exit of `refloat run`.
            until = None if may_run(pod.latest) else self._attempt.executor.stopping
            await removal.remove(
                self._cluster, pod.path, pod.uid, grace, pod.pause_until_gone, until
            )
        if pod.log and not self._concluded:
            await pod.log.finish(2)

    async def _stop_and_save(self, grace: int) -> None:
        """Delete a running pod, and save its files both before and after the SIGTERM.

        The first save is for a task that ignores the signal and is killed together with its helper.
        The second is for a task that writes its files when it gets the signal.
        """
        pod, files = self._pod, self._files
        assert pod.log is not None
        await files.save_checkpoint()
        await files.salvage(_SALVAGE_TIMEOUT)
        if pod.view.ended:
            return
        with suppress(ApiError):  # The removal that follows reports a refusal.
            await self._cluster.delete(pod.path, uid=pod.uid, grace=grace)
            killed_at = time.monotonic() + grace
            while not (pod.log.container_ended or pod.view.ended) and time.monotonic() < killed_at:
                await pod.wait_for_change(1)
            if time.monotonic() < killed_at:
                await files.save_checkpoint()
                await files.salvage(killed_at - time.monotonic())


async def fit_task_to_namespace(cluster: Cluster, attempt: AttemptContext, manifest: Json) -> None:
    """Complete the manifest, or raise Blocked. A lasting refusal is left to the create."""
    try:
        await admission.fit_to_namespace(cluster, manifest, is_task=True)
    except ApiError as error:
        # If the pod may exist already, it may itself be what fills the quota.
        if error.is_temporary if attempt.launched else admission.hides_the_answer(error):
            attempt.manifest = manifest
            raise cluster.as_blocked(attempt, error, launched=attempt.launched) from None
    if admission.has_chosen_user(manifest):
        attempt.permission_hint = (
            f"the namespace forbids root, so it ran as the user {admission.USER}. Use a folder "
            "that this user may write to, such as /tmp or a volume"
        )

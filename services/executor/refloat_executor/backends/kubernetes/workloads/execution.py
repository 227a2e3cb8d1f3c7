"""Runs one attempt of a task as a workload: a resource, with the task's files in its pods.

Each pod is filled as a task's own would be. Only the pods of the first template have a drain
helper. An operator sees a pod end only when that helper has exited too, so the outputs are read,
and saved in the store for an executor that may adopt the attempt, before the helper is released.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final

from pydantic_core import from_json, to_json

from refloat.common import aio
from refloat.common.model import Json
from refloat.protocol.events import Facts
from refloat.protocol.internal import AttemptRequest
from refloat_executor.attempts.checkpoints import add_latest_checkpoint
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.client.exec import CommandFailed, exec_script
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, FAILURE_FILE, FILL, ROOT
from refloat_executor.backends.kubernetes.pods.status import PodView
from refloat_executor.backends.kubernetes.resources.execution import ResourceExecution
from refloat_executor.backends.kubernetes.resources.history import Observation, PodHistory
from refloat_executor.backends.kubernetes.tasks.files import TaskFiles
from refloat_executor.backends.kubernetes.workloads.manifest import as_resource
from refloat_executor.failures import Failed, facts, with_declared_failure

_LATE_STATUS: Final = 2
_SAVED_OUTPUTS: Final = "outputs-so-far"


@dataclass
class _Pod:
    """One pod of the workload, as `TaskFiles` needs to see it."""

    history: PodHistory
    path: str
    recorder: DependencyRecorder
    follow: Callable[[float], Awaitable[None]]
    is_filled: bool = False

    @property
    def view(self) -> PodView:
        return self.history.view

    @property
    def has_started(self) -> bool:
        return self.view.started_at is not None

    @property
    def can_give_results(self) -> bool:
        names = (each["name"] for each in self.history.pod["spec"]["containers"])
        return DRAIN in names and not self.history.gone

    async def wait_for_change(self, timeout: float) -> None:
        await self.follow(timeout)


class WorkloadExecution(ResourceExecution):
    """The `Execution` of a task that has a `workload`."""

    def __init__(self, cluster: Cluster, attempt: AttemptContext) -> None:
        super().__init__(cluster, attempt)
        self._members: dict[str, tuple[_Pod, TaskFiles]] = {}
        """By the pod's uid."""
        self._outputs_key = f"{attempt.names.folder}/{_SAVED_OUTPUTS}"
        self._measuring = asyncio.Lock()
        self._checkpointed: TaskFiles | None = None

    async def remove(self) -> None:
        if self._checkpointed and self._attempt.finished_at is None:
            await self._checkpointed.save_checkpoint()
        await super().remove()

    async def measure(self, *, final: bool) -> None:
        meter = self._attempt.meter
        for pod, files in self._givers[:1] if meter and meter.collector.path else ():
            if meter and DRAIN in pod.view.running and not files.released:
                async with self._measuring:
                    await files.measure(meter, final=final)
        if final and self._pods:
            self._recorder.withhold_last_lines()

    async def close(self) -> None:
        if self._checkpointed:
            await self._checkpointed.checkpoints.stop()
        await super().close()

    async def _request_for_resource(self) -> AttemptRequest:
        attempt = self._attempt
        self._launch = attempt.render(ROOT)
        settings, config = attempt.executor.pod_settings, self._cluster.config.current
        return as_resource(attempt.request, self._launch, settings, config)

    def _add_helpers(self, manifest: Json) -> None:
        """Its templates are made from a task's pod, which has its helpers already."""

    async def _serve_helpers(self, seen: Observation) -> bool:
        for history in seen.pods:
            if (uid := history.pod["metadata"]["uid"]) not in self._members:
                self._members[uid] = self._member(history)
        for pod, files in self._members.values():
            if FILL in pod.view.running and not pod.is_filled:
                await self._fill(pod, files)
                return True
        givers = self._givers
        if self._attempt.task.checkpoint_every and givers and givers[0][0].has_started:
            await self._keep_checkpoints_of(givers[0][1])
        held = [(pod, files) for pod, files in givers if pod.view.ended and not files.released]
        if failed := [(pod, files) for pod, files in held if not pod.history.has_succeeded]:
            await self._release(failed)
            return True
        # An elastic job succeeds with whichever pod ends first, so all must end before any does.
        awaited = (pod.history for pod, _ in givers if pod.has_started and not pod.history.loss)
        if held and all(each.has_succeeded for each in awaited):
            await self.measure(final=True)
            await self._outputs(seen)
            await self._release(held)
            return True
        return False

    async def _fill(self, pod: _Pod, files: TaskFiles) -> None:
        """A pod may come late, or in place of another, so each gets what is then the checkpoint."""
        attempt, launch = self._attempt, replace(self._launch, inputs=dict(self._launch.inputs))
        try:
            async with (self._checkpointed or files).checkpoints.saving:
                await add_latest_checkpoint(attempt, launch)
                files.choose_route(launch)
                await files.fill()
        except Failed:
            await pod.wait_for_change(_LATE_STATUS)
            if not pod.view.disruption:  # The loss of a pod is judged as that of any resource's.
                raise
        pod.is_filled = True

    async def _outputs(self, seen: Observation) -> dict[str, Json]:
        attempt, store = self._attempt, self._attempt.executor.store
        if not attempt.task.outputs:
            return {}
        if not await asyncio.to_thread(store.exists, self._outputs_key):
            saved = to_json([await self._collect(), attempt.extra_outputs])
            await asyncio.to_thread(store.write, self._outputs_key, saved)
        outputs, attempt.extra_outputs = from_json(
            await asyncio.to_thread(store.read, self._outputs_key)
        )
        return dict(outputs)

    async def _collect(self) -> dict[str, Json]:
        """PyTorch chooses the rank 0 of an elastic job itself, and the others write nothing."""
        missing = Failed(facts("collect", "HelperFailed", "the pod that has the outputs is gone"))
        for _, files in (each for each in self._givers if not each[0].history.loss):
            try:
                return await files.collect(releasing=False)
            except Failed as error:
                if error.facts.reason != "OutputMissing":
                    raise
                missing = error
        raise missing

    async def _explain(self, failure: Facts, seen: Observation) -> Facts:
        """Ray's entrypoint is no container, so no status repeats the failure that it declared."""
        is_entrypoint = self._kind.builtin == "RayJob" and failure.exit_code and not failure.pod
        for pod in (each for each in seen.pods if each.label("ray.io/node-type") == "head"):
            if is_entrypoint and failure.reason == "Error" and not pod.gone:
                with suppress(ApiError, CommandFailed):
                    text, path = bytearray(), self._members[pod.pod["metadata"]["uid"]][0].path
                    read = f"head -c 4096 {FAILURE_FILE}"
                    await exec_script(
                        self._cluster.api, path, pod.mains[0], read, None, text.extend
                    )
                    declared = with_declared_failure(failure, text.decode(errors="replace"))
                    verdict_only = failure.model_copy(update={"declared": declared.declared})
                    return verdict_only if seen.withheld else declared
        return failure

    @property
    def _givers(self) -> list[tuple[_Pod, TaskFiles]]:
        """The pods that may have results, in the order of their names, which is that of ranks."""
        found = (each for each in self._members.values() if each[0].can_give_results)
        return sorted(found, key=lambda each: each[0].history.name)

    def _member(self, history: PodHistory) -> tuple[_Pod, TaskFiles]:
        assert self._pods is not None
        pod = _Pod(history, self._pods.path_of(history), self._recorder, self._wait_for_change)
        files = TaskFiles(self._cluster, self._attempt, pod)
        files.choose_route(self._launch)
        return pod, files

    async def _wait_for_change(self, timeout: float) -> None:
        assert self._pods is not None and self._uid is not None
        await aio.wait_for_event(self._changed, timeout)
        self._changed.clear()
        await self._pods.update(self._uid)

    async def _keep_checkpoints_of(self, files: TaskFiles) -> None:
        if self._checkpointed and self._checkpointed is not files:
            await self._checkpointed.checkpoints.stop()
        self._checkpointed = files
        files.checkpoints.start()

    async def _release(self, ended: list[tuple[_Pod, TaskFiles]]) -> None:
        for pod, files in ended:
            await files.wait_for_drain_helper()
            if files is self._checkpointed:
                await files.checkpoints.stop()
                if not pod.history.has_succeeded:
                    await files.save_checkpoint()
            await files.end_drain_helper()

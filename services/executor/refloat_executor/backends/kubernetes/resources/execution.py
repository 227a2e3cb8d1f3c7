"""Runs one attempt of a resource: creates the object, waits for its outcome, and removes it.

The outcome comes from the kind's `success` and `failure` conditions. The object's pods are followed
too, because they say more than its status does: why it is stuck, why it failed, and whether a
reported success was really cut short by an eviction.

When the object is removed depends on its kind's lifetime. A workload goes with its attempt. An
object that later nodes use, such as a volume claim, is reported as a leftover, and is removed when
the run no longer needs it.
"""

import asyncio
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Final

from refloat.common import aio
from refloat.common.model import Json, utc_now
from refloat.common.problems import Invalid
from refloat.plan.model import Resource
from refloat.protocol.events import Facts, Leftover
from refloat.protocol.internal import AttemptRequest
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.watch import Follower
from refloat_executor.backends.kubernetes.dependencies.recorder import DependencyRecorder
from refloat_executor.backends.kubernetes.labels import (
    ATTEMPT,
    has_generated_name,
    read_mark,
    with_marks,
)
from refloat_executor.backends.kubernetes.pods import removal
from refloat_executor.backends.kubernetes.pods.predecessors import wait_for_predecessors
from refloat_executor.backends.kubernetes.pods.queue import QueueFollower
from refloat_executor.backends.kubernetes.pods.status import keep_pull_error
from refloat_executor.backends.kubernetes.resources import blame, local_paths, outcome, progress
from refloat_executor.backends.kubernetes.resources.admission import fit_templates
from refloat_executor.backends.kubernetes.resources.history import Observation
from refloat_executor.backends.kubernetes.resources.manifest import (
    add_metrics_helpers,
    resource_manifest,
)
from refloat_executor.backends.kubernetes.resources.pods import ResourcePods
from refloat_executor.backends.kubernetes.resources.status import read_outputs
from refloat_executor.failures import Failed, facts

_OPERATOR_DELAY: Final = 2
"""Seconds that an operator gets to write a first status, and then again to make a first pod.

Without a status by then, the attempt is reported as waiting for the operator. With a status and no
pod, it is reported as started.
"""
PATIENCE: Final = 5
"""Seconds that an operator gets to react to a failed pod, if it is one that may never do so."""
_REFUSAL_CHECK_INTERVAL: Final = 60
"""Seconds between looks at an operator's refusal, which lapses without any change."""


def _has_started(seen: Observation) -> bool:
    return any(pod.view.started_at for pod in seen.pods)


class ResourceExecution:
    """The `Execution` of a resource that creates an object."""

    def __init__(self, cluster: Cluster, attempt: AttemptContext) -> None:
        self._cluster, self._attempt = cluster, attempt
        self._stack = ExitStack()
        self._changed = asyncio.Event()
        self._follower = Follower(self._changed)
        self._pods: ResourcePods | None = None
        self._uid: str | None = None
        self._stays = False
        """Whether the object is to outlive this attempt, so that `remove` must leave it alone."""
        self._queue = QueueFollower(cluster, self._changed)

    async def run(self) -> dict[str, Json]:
        attempt = self._attempt
        if not attempt.launched:
            attempt.validate(self._cluster.validator, on_cluster=True)
        try:
            await self._prepare()
            await fit_templates(self._cluster, self._manifest, self._kind)
        except ApiError as error:
            raise self._cluster.as_blocked(attempt, error, launched=attempt.launched) from None
        local_paths.check_artifacts(self._request, self._manifest)
        await wait_for_predecessors(self._cluster, attempt, self._manifest)
        await self._recorder.read_before_create()
        # An object that outlives its attempt has the same name in each, and is used again.
        reuse = self._kind.lifetime != "attempt"
        self._uid = self._follower.observe(
            await self._cluster.create(attempt, self._manifest, reuse=reuse)
        )
        return await self._run_to_end()

    async def adopt(self) -> dict[str, Json]:
        if not await self._find():
            message = "the executor died, and the attempt's resource is not there"
            raise Failed(facts("run", "ExecutorLost", message))
        assert self._pods is not None and self._uid is not None
        await self._pods.update(self._uid, adopted=True)
        return await self._run_to_end()

    async def remove(self) -> None:
        attempt = self._attempt
        if self._stays or not attempt.launched or not (self._uid or await self._find()):
            return
        assert self._pods is not None and self._uid is not None
        if self._kind.lifetime == "data" and read_mark(self._object, ATTEMPT) != attempt.names.key:
            # An earlier attempt created it, and later nodes may have written data to it since.
            return
        await self._pods.update(self._uid, relist=True)
        await self._recorder.record(self._object)
        await self._pods.mark_running()
        # The resource is deleted before its pods, or its operator would replace them.
        with suppress(ApiError):
            if not self._kind.is_pod:
                await self._cluster.delete(self._path, uid=self._uid)
        await asyncio.gather(
            self._pods.remove(), removal.remove(self._cluster, self._path, self._uid)
        )
        # The operator may have made more pods before it saw the delete.
        await self._pods.update(self._uid, relist=True)
        await self._pods.mark_running()
        await self._pods.remove()
        if attempt.finished_at is None:
            await self._pods.finish_logs(2)

    async def measure(self, *, final: bool) -> None:
        if self._pods:
            try:
                await self._pods.measure()
            finally:
                if final:
                    self._recorder.withhold_last_lines()

    async def close(self) -> None:
        if self._pods:
            await self._pods.close()
        self._queue.close()
        self._stack.close()

    @property
    def _object(self) -> Json:
        return self._follower.objects[self._uid or ""]

    @property
    def _resource(self) -> Resource:
        assert isinstance(self._request.body, Resource)
        return self._request.body

    # A task's workload overrides the next five methods.

    async def _request_for_resource(self) -> AttemptRequest:
        return self._attempt.request

    def _add_helpers(self, manifest: Json) -> None:
        add_metrics_helpers(manifest, self._kind, self._request, self._attempt.executor.settings)

    async def _serve_helpers(self, seen: Observation) -> bool:
        """Do what the helpers in the pods wait for. Returns whether to look at the pods again."""
        assert self._pods is not None
        if self._pods.has_unread_metrics:
            await self._pods.measure()
        if is_unfinished := self._pods.has_unread_metrics:
            await aio.wait_for_event(self._changed, 1)
        return is_unfinished

    async def _outputs(self, seen: Observation) -> dict[str, Json]:
        return read_outputs(self._resource, seen.resource)

    async def _explain(self, failure: Facts, seen: Observation) -> Facts:
        return failure

    async def _prepare(self) -> None:
        """Build the manifest, and start to watch for the object and its pods."""
        cluster = self._cluster
        request = self._request = await self._request_for_resource()
        manifest, self._kind = resource_manifest(request, cluster.config.current)
        self._add_helpers(manifest)
        self._manifest = with_marks(manifest, request, cluster.installation)
        collection, name = await cluster.collection(manifest), manifest["metadata"]["name"]
        self._path = join_path(collection, name)
        watch = cluster.watch(collection, cluster.installation_selector)
        self._stack.enter_context(watch.following(self._follower, [name]))
        self._recorder = DependencyRecorder(cluster, self._attempt, manifest, self._kind)
        self._pods = ResourcePods(
            cluster,
            self._attempt,
            manifest,
            self._kind,
            self._recorder,
            self._follower,
            self._changed,
        )
        self._attempt.folder.mkdir(parents=True, exist_ok=True)
        self._pods.start()

    async def _find(self) -> bool:
        """Look for the object that this attempt created earlier, and return whether it exists."""
        # There is no object if its kind is gone, or if its manifest cannot be built.
        with suppress(ApiError, Invalid, Failed):
            if self._pods is None:
                await retry_api_call(self._prepare)
            found = await retry_api_call(lambda: self._cluster.get(self._path))
            if found and read_mark(found, ATTEMPT) == self._attempt.names.key:
                self._uid = self._follower.observe(found)
        return self._uid is not None

    async def _run_to_end(self) -> dict[str, Json]:
        """Wait for the object's outcome, and return its outputs or raise Failed."""
        attempt, pods = self._attempt, self._pods
        assert pods is not None and self._uid is not None
        try:
            failure, seen = await self._wait_until_ended(pods, self._uid)
        except Invalid as error:
            raise Failed(facts("run", "InvalidInput", error.message, fix=error.fix)) from None
        attempt.finished_at = utc_now()
        await self._recorder.record(self._object)
        await pods.finish_logs()
        if attempt.started_at is None and (failure is None or _has_started(seen)):
            await attempt.report_started(attempt.finished_at)
        try:
            if failure:
                raise Failed(await self._explain(failure, seen))
            outputs = await self._outputs(seen)
        except Failed:
            # Other pods may still be running, and the operator may make more. Without
            # `finished_at`, the runner removes them before it reports the failure.
            attempt.finished_at = None
            raise
        self._stays = self._resource.stays
        if self._kind.lifetime != "attempt" and not self._stays:
            self._keep_as_leftover()
        return outputs

    async def _wait_until_ended(
        self, pods: ResourcePods, uid: str
    ) -> tuple[Facts | None, Observation]:
        """React to each change of the object or its pods. Return its failure, or None."""
        row = self._cluster.config.current.kind_of(self._manifest)
        quiet_since, had_status = time.monotonic(), False
        give_up_at: float | None = None
        while True:
            self._changed.clear()
            is_overdue = give_up_at is not None and time.monotonic() >= give_up_at
            seen = await pods.update(uid, relist=is_overdue)
            if await self._serve_helpers(seen):
                continue
            if ended := outcome.ending(seen, row):
                await self._recorder.refresh(older_than=0)
                # The verdict must not depend on which of the two watches is ahead.
                latest = await pods.update(uid, relist=True)
                seen = replace(latest, resource=seen.resource, gone=seen.gone)
                return outcome.failure_at(ended, seen), seen
            if (failure := blame.unending_failure(seen)) is None:
                give_up_at = None
            elif is_overdue:
                await self._recorder.refresh(older_than=0)
                return failure, seen
            elif give_up_at is None:
                give_up_at = time.monotonic() + PATIENCE
            if self._kind.is_job or self._kind.builtin in progress.SETS_OF_JOBS:
                await pods.delete_failed()
            if not had_status and seen.resource.get("status"):
                quiet_since, had_status = time.monotonic(), True
            unsettled = quiet_since + _OPERATOR_DELAY - time.monotonic()
            await self._report_progress(seen, settled=unsettled <= 0)
            idle = _REFUSAL_CHECK_INTERVAL if seen.refusals else 3600
            waits = [unsettled if unsettled > 0 else idle]
            waits += [] if give_up_at is None else [max(give_up_at - time.monotonic(), 0)]
            await aio.wait_for_event(self._changed, min(waits))

    async def _report_progress(self, seen: Observation, *, settled: bool) -> None:
        """Tell the scheduler when the attempt has started, and what it is waiting for.

        `settled` says that the operator has had `_OPERATOR_DELAY` to act.
        """
        attempt = self._attempt
        if trouble := progress.trouble(seen):
            held = (pod.pod for pod in seen.pods if pod.name == trouble.pod and not pod.gone)
            trouble = await self._queue.explain(trouble, next(held, seen.resource))
        elif settled and not seen.resource.get("status") and not seen.pods:
            trouble = facts("start", "NotPickedUp", f"no operator has picked up {seen.name}")
        runs_without_pods = settled and not seen.pods and not trouble
        if attempt.started_at is None and (runs_without_pods or _has_started(seen)):
            await attempt.report_started(utc_now())
        if trouble:
            await attempt.report_waiting(keep_pull_error(attempt.waiting_for, trouble))
        else:
            await attempt.report_unblocked()

    def _keep_as_leftover(self) -> None:
        """Leave the object for later nodes, and have it removed when the run is done with it."""
        holds_data = self._kind.lifetime == "data"
        is_ours = has_generated_name(self._manifest)
        self._stays = True
        if is_ours or not holds_data:  # Data that the user has named is the user's to delete.
            self._attempt.leftover = Leftover(
                path=self._path, uid=self._uid or "", holds_data=holds_data
            )

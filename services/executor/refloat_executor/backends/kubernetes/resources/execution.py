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
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Final

from refloat.common import aio
from refloat.common.model import Json, utc_now
from refloat.common.problems import Invalid
from refloat.plan.manifests import at
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import holds
from refloat.protocol.events import Facts, Leftover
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
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.pods.predecessors import wait_for_predecessors
from refloat_executor.backends.kubernetes.pods.status import PodView, keep_pull_error
from refloat_executor.backends.kubernetes.resources import local_paths
from refloat_executor.backends.kubernetes.resources.admission import fit_templates
from refloat_executor.backends.kubernetes.resources.manifest import (
    add_metrics_helpers,
    resource_manifest,
)
from refloat_executor.backends.kubernetes.resources.pods import ResourcePods
from refloat_executor.backends.kubernetes.resources.status import (
    is_one_pod,
    is_suspended,
    read_outputs,
    reported_failure,
)
from refloat_executor.failures import Failed, facts

_OPERATOR_DELAY: Final = 2
"""Seconds that an operator gets to write a first status, and then again to make a first pod.

Without a status by then, the attempt is reported as waiting for the operator. With a status and no
pod, it is reported as started.
"""


def _is_held_by_sidecar(view: PodView) -> bool:
    """Whether the pod's work has ended while a container other than the helper still runs."""
    return view.ended and any(name != DRAIN for name in view.running)


def _has_enough_completions(job: Json, views: Collection[PodView]) -> bool:
    """Whether enough pods have succeeded. Raises Failed if sidecars leave no room for the rest."""
    succeeded = [view for view in views if view.ended and not view.failure]
    parallelism = at(job, "spec.parallelism") or 1
    if len(succeeded) >= (at(job, "spec.completions") or parallelism):
        return True
    if sum(map(_is_held_by_sidecar, succeeded)) >= parallelism:
        message = "a sidecar keeps the Job from its next pod"
        fix = "Make the sidecar an init container with restartPolicy: Always."
        raise Failed(facts("run", "InvalidSpec", message, fix=fix))
    return False


class ResourceExecution:
    """The `Execution` of a resource that creates an object."""

    def __init__(self, cluster: Cluster, attempt: AttemptContext, resource: Resource) -> None:
        self._cluster, self._attempt, self._resource = cluster, attempt, resource
        self._stack = ExitStack()
        self._changed = asyncio.Event()
        self._follower = Follower(self._changed)
        self._pods: ResourcePods | None = None
        self._uid: str | None = None
        self._stays = False
        """Whether the object is to outlive this attempt, so that `remove` must leave it alone."""
        self._unmet_success: Facts | None = None
        """The failure of an object that ended without meeting the node's own `success`."""

    async def run(self) -> dict[str, Json]:
        attempt = self._attempt
        if not attempt.launched:
            attempt.validate(self._cluster.validator, on_cluster=True)
        try:
            await self._prepare()
            await fit_templates(self._cluster, self._manifest, self._kind)
        except ApiError as error:
            raise self._cluster.as_blocked(attempt, error, launched=attempt.launched) from None
        local_paths.check_artifacts(attempt.request, self._manifest)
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
        return await self._run_to_end()

    async def remove(self) -> None:
        attempt = self._attempt
        if self._stays or not attempt.launched or not (self._uid or await self._find()):
            return
        assert self._pods is not None
        if self._kind.lifetime == "data" and read_mark(self._object, ATTEMPT) != attempt.names.key:
            # An earlier attempt created it, and later nodes may have written data to it since.
            return
        await self._pods.update(self._object, relist=True)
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
        await self._pods.update(self._object, relist=True)
        await self._pods.wait_for_garbage_collector()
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
        self._stack.close()

    @property
    def _object(self) -> Json:
        return self._follower.objects[self._uid or ""]

    async def _prepare(self) -> None:
        """Build the manifest, and start to watch for the object and its pods."""
        cluster, request = self._cluster, self._attempt.request
        manifest, self._kind = resource_manifest(request, cluster.config.current)
        add_metrics_helpers(manifest, self._kind, request, self._attempt.executor.settings)
        self._manifest = with_marks(manifest, request, cluster.installation)
        collection, name = await cluster.collection(manifest), manifest["metadata"]["name"]
        self._path = join_path(collection, name)
        watch = cluster.watch(collection, cluster.installation_selector)
        self._stack.enter_context(watch.following(self._follower, [name]))
        self._recorder = DependencyRecorder(cluster, self._attempt, manifest, self._kind)
        self._pods = ResourcePods(
            cluster, self._attempt, manifest, self._kind, self._recorder, self._changed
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
        assert pods is not None
        try:
            succeeded = await self._wait_until_ended(pods)
        except Invalid as error:
            raise Failed(facts("run", "InvalidInput", error.message, fix=error.fix)) from None
        attempt.finished_at = utc_now()
        await pods.update(self._object, relist=True)
        await self._recorder.refresh(older_than=0)
        await self._recorder.record(self._object)
        await pods.finish_logs()
        if attempt.started_at is None and (succeeded or pods.any_started):
            await attempt.report_started(attempt.finished_at)
        try:
            if not succeeded:
                raise Failed(self._unmet_success or self._failure_facts(pods))
            if failure := pods.false_success:
                raise Failed(failure)
            outputs = read_outputs(self._resource, self._object)
        except Failed:
            # Other pods may still be running, and the operator may make more. Without
            # `finished_at`, the runner removes them before it reports the failure.
            attempt.finished_at = None
            raise
        self._stays = self._resource.stays
        if self._kind.lifetime != "attempt" and not self._stays:
            self._keep_as_leftover()
        return outputs

    async def _wait_until_ended(self, pods: ResourcePods) -> bool:
        """React to each change of the object or its pods, and return whether it succeeded."""
        quiet_since, had_status = time.monotonic(), False
        while True:
            self._changed.clear()
            await pods.update(self._object)
            if pods.has_unread_metrics:
                await pods.measure()
            if pods.has_unread_metrics:
                await aio.wait_for_event(self._changed, 1)
                continue
            if (outcome := self._outcome(pods)) is not None:
                return outcome
            if self._kind.is_job:
                await pods.delete_failed()
            if not had_status and self._object.get("status"):
                quiet_since, had_status = time.monotonic(), True
            unsettled = quiet_since + _OPERATOR_DELAY - time.monotonic()
            await self._report_progress(pods, settled=unsettled <= 0)
            await aio.wait_for_event(self._changed, unsettled if unsettled > 0 else 3600)

    def _outcome(self, pods: ResourcePods) -> bool | None:
        """True if the object has succeeded, False if it has failed, and None if it goes on."""
        found, kind = self._object, self._kind
        if holds(kind.failure, found):
            return False
        if holds(kind.success or "false", found):
            return True
        # The node's own `success` may never hold. The table's then says when the object has ended.
        row = self._cluster.config.current.kind_of(found)
        ended = row.lifetime == "attempt" and holds(row.success or "false", found)
        views = pods.views.values()
        if (kind.is_pod or kind.is_job) and any(map(_is_held_by_sidecar, views)):
            # A sidecar that never exits keeps its pod, and so its Job, from ending. The outcome is
            # then counted here, as the Job's controller would count it.
            if any(view.failure for view in views) and not at(found, "spec.backoffLimit"):
                return False
            ended = _has_enough_completions(found, views)
        if ended and self._resource.success:
            message = f"the {kind.name} has ended, and `success` is not true: {kind.success}"
            self._unmet_success = facts("run", "ResourceFailed", message)
            return False
        if ended:
            return True
        # A Pod that is being deleted runs on through its grace period, and then has a status.
        deleted = found["metadata"].get("deletionTimestamp") and not kind.is_pod
        return False if deleted or self._uid in self._follower.gone else None

    async def _report_progress(self, pods: ResourcePods, *, settled: bool) -> None:
        """Tell the scheduler when the attempt has started, and what it is waiting for.

        `settled` says that the operator has had `_OPERATOR_DELAY` to act.
        """
        attempt, found = self._attempt, self._object
        name = f"{self._kind.name} {found['metadata']['name']}"
        trouble = pods.trouble
        if is_suspended(found):
            trouble = facts("start", "Suspended", f"{name} is suspended")
        elif settled and not found.get("status") and not pods.views:
            trouble = facts("start", "NotPickedUp", f"no operator has picked up {name}")
        runs_without_pods = settled and not pods.views and not trouble
        if attempt.started_at is None and (runs_without_pods or pods.any_started):
            await attempt.report_started(utc_now())
        if trouble:
            await attempt.report_waiting(keep_pull_error(attempt.waiting_for, trouble))
        else:
            await attempt.report_unblocked()

    def _failure_facts(self, pods: ResourcePods) -> Facts:
        """Why the object failed, preferably as told by the first pod that failed or is stuck."""
        found, kind = self._object, self._kind
        name = f"{kind.name} {found['metadata']['name']}"
        deleted = found["metadata"].get("deletionTimestamp") or self._uid in self._follower.gone
        if deleted and not kind.is_pod and not holds(kind.failure, found):
            return facts("run", "ResourceDeleted", f"{name} was deleted")
        reason, message = reported_failure(found, kind)
        if message and self._recorder.withheld:  # An operator may quote a pod's log or its message.
            message = f"its message is withheld: {self._recorder.withheld}"
        summary = ": ".join(filter(None, (f"{name} failed", reason, message)))
        if reason == "DeadlineExceeded":
            return facts("run", reason, summary)
        # An operator deletes the pods of a failed resource, so a deleted pod is no evidence of why
        # it failed. The exceptions are a bare Pod, and a Job that counted the deleted pod against
        # its backoff limit.
        evidence = [f for f in pods.failures.values() if f.reason != "PodDeleted"]
        if trouble := pods.trouble:
            evidence.append(trouble)
        if kind.is_pod or reason == "BackoffLimitExceeded":
            evidence += pods.failures.values()
        if not evidence:
            return facts("run", "ResourceFailed", summary)
        suffix = "" if is_one_pod(found, kind) else f" ({summary})"
        return evidence[0].model_copy(update={"message": evidence[0].message + suffix})

    def _keep_as_leftover(self) -> None:
        """Leave the object for later nodes, and have it removed when the run is done with it."""
        holds_data = self._kind.lifetime == "data"
        is_ours = has_generated_name(self._manifest)
        self._stays = True
        if is_ours or not holds_data:  # Data that the user has named is the user's to delete.
            self._attempt.leftover = Leftover(
                path=self._path, uid=self._uid or "", holds_data=holds_data
            )

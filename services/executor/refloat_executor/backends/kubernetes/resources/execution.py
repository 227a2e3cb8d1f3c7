"""Any resource as an attempt: creates it, reads its status and its pods, and removes it."""

import asyncio
import time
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
from refloat_executor.backends.kubernetes.resources.manifest import (
    add_metrics_helpers,
    resource_manifest,
)
from refloat_executor.backends.kubernetes.resources.pods import ResourcePods
from refloat_executor.backends.kubernetes.resources.status import (
    is_one_pod,
    is_suspended,
    own_failure,
    read_outputs,
)
from refloat_executor.failures import Failed, facts

_OPERATOR_DELAY: Final = 2
"""An operator is given this long to write a status, and then to make a pod, before it is missed."""


def _is_held_by_sidecar(view: PodView) -> bool:
    return view.ended and any(name != DRAIN for name in view.running)


class ResourceExecution:
    def __init__(self, cluster: Cluster, attempt: AttemptContext, resource: Resource) -> None:
        self._cluster, self._attempt, self._resource = cluster, attempt, resource
        self._stack = ExitStack()
        self._changed = asyncio.Event()
        self._follower = Follower(self._changed)
        self._pods: ResourcePods | None = None
        self._uid: str | None = None
        self._stays = False
        self._unmet_success: Facts | None = None

    async def run(self) -> dict[str, Json]:
        attempt = self._attempt
        if not attempt.launched:
            attempt.inspect(self._cluster.validator, on_cluster=True)
        try:
            await self._prepare()
        except ApiError as error:
            raise self._cluster.as_blocked(attempt, error, launched=attempt.launched) from None
        local_paths.check_artifacts(attempt.request, self._manifest)
        await wait_for_predecessors(self._cluster, attempt, self._manifest)
        await self._recorder.read_before_create()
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
            return  # An earlier attempt made it, and later steps may have filled it since.
        await self._pods.update(self._object, relist=True)
        await self._recorder.record(self._object)
        await self._pods.mark_running()
        # The owner goes first, or its operator would replace the pods.
        with suppress(ApiError):
            if self._kind.name != "Pod":
                await self._cluster.delete(self._path, uid=self._uid)
        await asyncio.gather(
            self._pods.remove(), removal.remove(self._cluster, self._path, self._uid)
        )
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
        with suppress(ApiError, Invalid, Failed):  # Its kind is gone, or it could never be made.
            if self._pods is None:
                await retry_api_call(self._prepare)
            found = await retry_api_call(lambda: self._cluster.get(self._path))
            if found and read_mark(found, ATTEMPT) == self._attempt.names.key:
                self._uid = self._follower.observe(found)
        return self._uid is not None

    async def _run_to_end(self) -> dict[str, Json]:
        attempt, pods = self._attempt, self._pods
        assert pods is not None
        try:
            succeeded = await self._follow(pods)
        except Invalid as error:
            raise Failed(facts("run", "InvalidInput", error.message, fix=error.fix)) from None
        attempt.finished_at = utc_now()
        await pods.update(self._object, relist=True)
        await self._recorder.refresh(older_than=0)
        await self._recorder.record(self._object)
        await pods.finish_logs()
        if attempt.started_at is None and (
            succeeded or any(v.started_at for v in pods.views.values())
        ):
            await attempt.started(attempt.finished_at)
        try:
            if not succeeded:
                raise Failed(self._unmet_success or self._failure_facts(pods))
            if failure := pods.false_success:
                raise Failed(failure)
            outputs = read_outputs(self._resource, self._object)
        except Failed:
            # Its other pods may still be running, and its operator may make more. The attempt is
            # not over, so its failure is reported only after they have been removed.
            attempt.finished_at = None
            raise
        self._stays = self._resource.stays
        if self._kind.lifetime != "attempt" and not self._stays:
            self._keep_as_leftover()
        return outputs

    async def _follow(self, pods: ResourcePods) -> bool:
        """Whether it succeeded."""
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
            if self._kind.name == "Job":
                await pods.delete_failed()
            if not had_status and self._object.get("status"):
                quiet_since, had_status = time.monotonic(), True
            unsettled = quiet_since + _OPERATOR_DELAY - time.monotonic()
            await self._note_progress(pods, settled=unsettled <= 0)
            await aio.wait_for_event(self._changed, unsettled if unsettled > 0 else 3600)

    def _outcome(self, pods: ResourcePods) -> bool | None:
        found, kind = self._object, self._kind
        if holds(kind.failure, found):
            return False
        if holds(kind.success or "false", found):
            return True
        row = self._cluster.config.current.kind_of(found)
        ended = row.lifetime == "attempt" and holds(row.success or "false", found)
        if kind.name in ("Pod", "Job") and any(map(_is_held_by_sidecar, pods.views.values())):
            # A sidecar that never exits keeps the pod, and so its Job, from ending.
            if any(view.failure for view in pods.views.values()) and not at(
                found, "spec.backoffLimit"
            ):
                return False
            done = sum(view.ended and not view.failure for view in pods.views.values())
            parallelism = at(found, "spec.parallelism") or 1
            ended = done >= (at(found, "spec.completions") or parallelism)
            if (
                not ended
                and sum(_is_held_by_sidecar(v) and not v.failure for v in pods.views.values())
                >= parallelism
            ):
                fix = "Make the sidecar an init container with restartPolicy: Always."
                raise Failed(
                    facts(
                        "run", "InvalidSpec", "a sidecar keeps the Job from its next pod", fix=fix
                    )
                )
        if ended and self._resource.success:
            message = f"the {kind.name} has ended, and `success` is not true: {kind.success}"
            self._unmet_success = facts("run", "ResourceFailed", message)
            return False
        deleted = found["metadata"].get("deletionTimestamp") and kind.name != "Pod"
        return ended or (False if deleted or self._uid in self._follower.gone else None)

    async def _note_progress(self, pods: ResourcePods, *, settled: bool) -> None:
        attempt, found = self._attempt, self._object
        name = f"{self._kind.name} {found['metadata']['name']}"
        trouble = pods.trouble
        if is_suspended(found):
            trouble = facts("start", "Suspended", f"{name} is suspended")
        elif settled and not found.get("status") and not pods.views:
            trouble = facts("start", "NotPickedUp", f"no operator has picked up {name}")
        runs_without_pods = settled and not pods.views and not trouble
        if attempt.started_at is None and (
            runs_without_pods or any(v.started_at for v in pods.views.values())
        ):
            await attempt.started(utc_now())
        if trouble:
            await attempt.wait(keep_pull_error(attempt.waiting_for, trouble))
        else:
            await attempt.unblocked()

    def _failure_facts(self, pods: ResourcePods) -> Facts:
        """The first pod that failed or is stuck knows more than the resource does."""
        found, kind = self._object, self._kind
        name = f"{kind.name} {found['metadata']['name']}"
        deleted = found["metadata"].get("deletionTimestamp") or self._uid in self._follower.gone
        if deleted and kind.name != "Pod" and not holds(kind.failure, found):
            return facts("run", "ResourceDeleted", f"{name} was deleted")
        reason, message = own_failure(found, kind)
        if message and self._recorder.withheld:  # An operator may quote a pod's log or its message.
            message = f"its message is withheld: {self._recorder.withheld}"
        summary = ": ".join(filter(None, (f"{name} failed", reason, message)))
        if reason == "DeadlineExceeded":
            return facts("run", reason, summary)
        # Operators delete the pods of what has failed, which says nothing about why it did.
        deletions_count = kind.name == "Pod" or reason == "BackoffLimitExceeded"
        evidence = [f for f in pods.failures.values() if f.reason != "PodDeleted"]
        evidence += filter(
            None, [pods.trouble, *(pods.failures.values() if deletions_count else ())]
        )
        if not evidence:
            return facts("run", "ResourceFailed", summary)
        suffix = "" if is_one_pod(found, kind) else f" ({summary})"
        return evidence[0].model_copy(update={"message": evidence[0].message + suffix})

    def _keep_as_leftover(self) -> None:
        holds_data = self._kind.lifetime == "data"
        is_ours = has_generated_name(self._manifest)
        self._stays = True
        if is_ours or not holds_data:  # Data that the user has named is the user's to delete.
            self._attempt.leftover = Leftover(
                path=self._path, uid=self._uid or "", holds_data=holds_data
            )

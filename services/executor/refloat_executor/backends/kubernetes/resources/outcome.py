"""Tells whether a resource has ended, and how. It does no I/O."""

from typing import Literal, TypeAlias

from refloat.plan.manifests import at
from refloat.plan.resource_kinds import Kind, holds
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.resources import blame, progress
from refloat_executor.backends.kubernetes.resources.history import Observation
from refloat_executor.backends.kubernetes.resources.status import completions_of
from refloat_executor.failures import Failed, facts

Ending: TypeAlias = Literal["succeeded", "failed", "unmet"]
"""`unmet` is for a workload that has ended well, but without the node's own `success`."""


def ending(seen: Observation, row: Kind) -> Ending | None:
    """How the resource has ended, if it has. `row` is its kind without the node's conditions."""
    found, kind = seen.resource, seen.kind
    if holds(kind.failure, found):
        return "failed"
    if holds(kind.success or "false", found):
        return "succeeded"
    # The node's own `success` may never hold. The table's then says when the object has ended.
    has_ended = row.lifetime == "attempt" and holds(row.success or "false", found)
    # A sidecar that never exits keeps its pod, and so the resource, from ending. The outcome is
    # then counted here, as the controller would count it.
    held = [pod for pod in seen.pods if pod.is_held_by_sidecar]
    if held and (kind.is_pod or kind.is_job):
        if any(pod.failure for pod in seen.pods) and not at(found, "spec.backoffLimit"):
            return "failed"
        has_ended = _has_enough_completions(seen)
    elif held and kind.builtin == "JobSet":
        has_ended = has_ended or _has_completed_every_job(seen)
    elif held and at(found, "spec.elasticPolicy") is not None:
        started = (pod for pod in seen.pods if pod.view.started_at and not pod.loss)
        has_ended = has_ended or all(pod.has_succeeded for pod in started)
    elif any(pod.has_succeeded and pod in held for pod in blame.leaders(seen)):
        has_ended = True
    if has_ended:
        return "succeeded" if kind.success == row.success else "unmet"
    # A Pod that is being deleted runs on through its grace period, and then has a status.
    is_deleted = at(found, "metadata.deletionTimestamp") and not kind.is_pod
    return "failed" if is_deleted or seen.gone else None


def failure_at(ended: Ending, seen: Observation) -> Facts | None:
    """The facts of the attempt's failure, or None if it has succeeded."""
    if ended == "unmet":
        message = f"the {seen.kind.name} has ended, and `success` is not true: {seen.kind.success}"
        return facts("run", "ResourceFailed", message)
    return blame.failure(seen) if ended == "failed" else blame.false_success(seen)


def _has_completed_every_job(seen: Observation) -> bool:
    """Whether a JobSet has as many pods that have succeeded as all of its Jobs need."""
    needed = sum(
        each.get("replicas", 1) * completions_of(each.get("template"))
        for each in at(seen.resource, "spec.replicatedJobs") or ()
    )
    # A restart of the JobSet deletes its pods, and those that had succeeded then count no more.
    return bool(sum(pod.has_succeeded and not pod.gone for pod in seen.pods) >= needed)


def _has_enough_completions(seen: Observation) -> bool:
    """Whether enough pods have succeeded. Raises Failed if sidecars leave no room for the rest."""
    succeeded = [pod for pod in seen.pods if pod.has_succeeded]
    parallelism = at(seen.resource, "spec.parallelism") or 1
    if len(succeeded) >= completions_of(seen.resource):
        return True
    if sum(pod.is_held_by_sidecar for pod in succeeded) >= parallelism:
        raise Failed(progress.held_by_sidecar(seen))
    return False

"""Tells whether a resource has ended, and how. It does no I/O."""

from typing import Literal, TypeAlias

from refloat.plan.manifests import at
from refloat.plan.resource_kinds import Kind, holds
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.resources import blame
from refloat_executor.backends.kubernetes.resources.history import Observation, PodHistory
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
    if (kind.is_pod or kind.is_job) and any(map(_is_held_by_sidecar, seen.pods)):
        if any(pod.failure for pod in seen.pods) and not at(found, "spec.backoffLimit"):
            return "failed"
        has_ended = _has_enough_completions(seen)
    elif any(pod.has_succeeded and _is_held_by_sidecar(pod) for pod in blame.leaders(seen)):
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


def _is_held_by_sidecar(pod: PodHistory) -> bool:
    """Whether the pod's work has ended while a container other than the helper still runs."""
    return pod.view.ended and not pod.loss and any(name != DRAIN for name in pod.view.running)


def _has_enough_completions(seen: Observation) -> bool:
    """Whether enough pods have succeeded. Raises Failed if sidecars leave no room for the rest."""
    succeeded = [pod for pod in seen.pods if pod.has_succeeded]
    parallelism = at(seen.resource, "spec.parallelism") or 1
    if len(succeeded) >= (at(seen.resource, "spec.completions") or parallelism):
        return True
    if sum(map(_is_held_by_sidecar, succeeded)) >= parallelism:
        message = "a sidecar keeps the Job from its next pod"
        fix = "Make the sidecar an init container with restartPolicy: Always."
        raise Failed(facts("run", "InvalidSpec", message, fix=fix))
    return False

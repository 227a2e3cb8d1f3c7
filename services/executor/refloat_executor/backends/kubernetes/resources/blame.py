"""Explains why a resource has failed, and checks that its success is real. It does no I/O.

An operator's own message seldom says more than that a pod has failed, so the explanation is the
setback of one pod. Many pods may have had one: some were replaced, some were tolerated, and some
only went down with the pod that failed first.
"""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Final, NamedTuple

from refloat.plan.manifests import at
from refloat.plan.resource_kinds import JOB_ROLE, REPLICA_TYPE, holds
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.resources import argo, progress, ray, sizes
from refloat_executor.backends.kubernetes.resources.history import (
    Observation,
    PodHistory,
    Setback,
    about,
)
from refloat_executor.backends.kubernetes.resources.refusals import quoted_refusal
from refloat_executor.backends.kubernetes.resources.status import (
    completions_of,
    is_one_pod,
    reported_failure,
)
from refloat_executor.failures import facts

_KNOCK_ON: Final = timedelta(seconds=60)
"""A pod that exits with an error this soon after another's setback is taken to fail for that."""
_DEADLINES: Final = ("DeadlineExceeded", "PipelineRunTimeout")
_DELETE_PODS_TO_STOP: Final = ("JobSet", "TrainJob", "PipelineRun")
"""The kinds that delete a pod at a deadline of its own, and fail for that reason only later."""


class _Suspect(NamedTuple):
    pod: PodHistory
    setback: Setback

    @property
    def is_deleted(self) -> bool:
        return self.setback.facts.reason == "PodDeleted"


def failure(seen: Observation) -> Facts:
    """The facts of a resource that has failed, or has been deleted."""
    resource, kind = seen.resource, seen.kind
    is_deleted = seen.gone or at(resource, "metadata.deletionTimestamp")
    if is_deleted and not kind.is_pod and not holds(kind.failure, resource):
        return facts("run", "ResourceDeleted", f"{seen.name} was deleted")
    reason, message = reported_failure(resource, kind)
    shown = f"its message is withheld: {seen.withheld}" if message and seen.withheld else message
    summary = ": ".join(filter(None, (f"{seen.name} failed", reason, shown)))
    if reason in _DEADLINES:
        return facts("run", "DeadlineExceeded", summary)
    suspects = [_Suspect(p, p.setback) for p in _deciding(seen, reason, message) if p.setback]
    if _has_used_up_its_restarts(seen):  # The operator then deletes the pods that it restarted.
        suspects = [
            _Suspect(each.pod, each.pod.crash) if each.is_deleted and each.pod.crash else each
            for each in suspects
        ]
    if not _fails_for_a_deleted_pod(seen, reason):
        suspects = [each for each in suspects if not each.is_deleted]
    current = [each for each in suspects if not seen.is_replaced(each.pod)]
    if kind.builtin == "RayJob" and (told := ray.failed_entrypoint(seen)):
        # Ray has outlived the entrypoint, so only what was ending the head can explain more.
        current = [e for e in current if not e.is_deleted and not _is_plain_exit(e.setback.facts)]
        if not current:
            pod, found = told
            if pod:
                return _facts_of(seen, pod, found)
            cause = _cause_of(seen, None) if found.reason == "Error" else None
            return _explained(seen, cause, found.message) if cause else found
    if not any(not each.is_deleted for each in current):
        # The operator may have replaced a pod before it gave up, or seem to have.
        current += sorted(set(suspects) - set(current), key=lambda s: s.setback.order)[-1:]
    if current:
        return _explained(
            seen, _first(seen, current), "" if is_one_pod(resource, kind) else summary
        )
    told_object = resource | {"status": (resource.get("status") or {}) | {"message": message}}
    if holds(kind.invalid, told_object):
        return facts("run", "ResourceInvalid", summary)
    stuck = progress.trouble(seen)
    if found_trouble := stuck or (None if seen.withheld else quoted_refusal(message)):
        return found_trouble.model_copy(
            update={"message": found_trouble.message + (f" ({summary})" if stuck else "")}
        )
    is_lost = kind.builtin == "RayJob" and ray.has_lost_the_job(resource)
    return facts("run", "RayJobLost" if is_lost else "ResourceFailed", summary)


def unending_failure(seen: Observation) -> Facts | None:
    """The facts of a failure that the operator will not report, or will not stop at."""
    if pods := progress.hopeless_pods(seen):
        own = [_Suspect(pod, setback) for pod in pods if (setback := pod.failure or pod.crash)]
        return _explained(seen, _first(seen, own), "")
    return progress.lost_dask_pod(seen) or progress.stalled_by_sidecars(seen)


def false_success(seen: Observation) -> Facts | None:
    """The failure of a pod that was cut short but exited with 0, which misleads its operator."""
    kind, pods = seen.kind, [pod for pod in seen.pods if pod.is_essential]
    if kind.is_job:
        if sum(pod.has_succeeded for pod in pods) >= completions_of(seen.resource):
            return None
    elif kind.builtin == "Workflow" and (nodes := argo.nodes_of(seen.resource)):
        pods = [p for p in pods if at(nodes.get(argo.node_id_of(p.pod)), "phase") == "Succeeded"]
    elif kind.builtin == "RayJob":  # Ray itself has seen the entrypoint succeed.
        return None
    elif at(seen.resource, "spec.elasticPolicy") is not None and not leaders(seen):
        # An elastic PyTorchJob succeeds with whichever of its workers ends first.
        pods = [] if any(pod.has_succeeded for pod in pods) else pods
    else:
        # These operators delete the other pods once the pod that leads them has ended.
        pods = leaders(seen) or pods
    for pod in pods:
        found = pod.view.effective_failure
        if (
            found is None
            or found.exit_code != 0
            or pod.pod["spec"].get("restartPolicy") == "Always"
        ):
            continue
        # An operator that is not known may delete its workers once their work is done.
        if found.reason == "PodDeleted" and kind.gives_up is None:
            continue
        if kind.is_job or not any(other.has_succeeded for other in seen.successors(pod)):
            return _facts_of(seen, pod, found)
    return None


def leaders(seen: Observation) -> list[PodHistory]:
    """The pods whose success is the job's, whatever its other pods do."""
    if seen.kind.builtin == "DaskJob":
        return [pod for pod in seen.pods if pod.label("dask.org/component") == "job-runner"]
    # Without a master, the first worker has its role. Only a TFJob then goes by that worker alone.
    may_be_worker = seen.kind.builtin == "TFJob" and not at(seen.resource, "spec.successPolicy")
    return [
        pod
        for pod in seen.pods
        if pod.label(JOB_ROLE) in ("master", "launcher")
        if may_be_worker or pod.label(REPLICA_TYPE) != "worker"
    ]


def _deciding(seen: Observation, reason: str, message: str) -> Sequence[PodHistory]:
    """The pods for which the operator can have failed the resource."""
    essential = [pod for pod in seen.pods if pod.is_essential]
    match seen.kind.builtin:
        case "Workflow" if ids := argo.deciding_ids(seen.resource):
            return [pod for pod in essential if argo.node_id_of(pod.pod) in ids]
        case "JobSet" | "TrainJob" if job := re.search(r"first failed job: ([^)]+)\)", message):
            return [p for p in essential if p.label("batch.kubernetes.io/job-name") == job[1]]
        case "PipelineRun":
            tolerated = ("pipeline.tekton.dev/pipeline-task-on-error", "continue")
            return [
                pod
                for pod in essential
                if tolerated not in (at(pod.pod, "metadata.annotations") or {}).items()
                if not any(other.has_succeeded for other in seen.successors(pod))
            ]
        case "RayJob" if reason == "SubmissionFailed":
            return [pod for pod in seen.pods if pod.label("ray.io/node-type") != "worker"]
    return essential


def _has_used_up_its_restarts(seen: Observation) -> bool:
    spec = at(seen.resource, "spec.runPolicy") or seen.resource.get("spec")
    limit = at(spec, "backoffLimit")
    return limit is not None and sum(pod.crashes for pod in seen.pods) >= max(limit, 1)


def _fails_for_a_deleted_pod(seen: Observation, reason: str) -> bool:
    """Whether a deleted pod can be why the resource failed, and not only its clearing up."""
    if seen.kind.is_job:
        return reason in ("BackoffLimitExceeded", "")
    return seen.kind.gives_up is not None and seen.kind.builtin not in _DELETE_PODS_TO_STOP


def _first(seen: Observation, suspects: list[_Suspect]) -> _Suspect:
    """The setback from which the others follow."""
    earliest = min(suspects, key=lambda each: each.setback.order)
    if earliest.is_deleted:
        return earliest
    # Kubelets report at their own pace, so an exit with an error may be seen before its cause.
    first = min(
        (each for each in suspects if not each.is_deleted),
        key=lambda each: (_is_plain_exit(each.setback.facts), each.setback.order),
    )
    return (_cause_of(seen, first) if _is_plain_exit(first.setback.facts) else None) or first


def _is_plain_exit(found: Facts) -> bool:
    return found.reason == "Error" and not found.declared and found.retry_after is None


def _cause_of(seen: Observation, effect: _Suspect | None) -> _Suspect | None:
    """A setback in another group of pods that came just before an exit with an error.

    That is a replaceable pod that ran out of memory, or an essential one that was lost and has not
    been replaced in time. Pods that run one after another, as in a Workflow, have no such effect.
    """
    if seen.kind.builtin in ("Workflow", "PipelineRun"):
        return None
    when = (effect and effect.setback.at) or seen.now
    for pod in seen.pods:
        if effect and pod.group == effect.pod.group:
            continue
        setback = pod.loss if pod.is_essential else pod.failure or pod.crash
        if setback is None:
            continue
        is_recent = setback.at is not None and abs(when - setback.at) <= _KNOCK_ON
        if pod.is_essential:
            is_first = effect is not None and setback.order < effect.setback.order
            is_cause = is_first and (is_recent or not seen.is_replaced(pod))
        else:
            is_cause = is_recent and setback.facts.reason == "OOMKilled"
        if is_cause:
            return _Suspect(pod, setback)
    return None


def _explained(seen: Observation, suspect: _Suspect, summary: str) -> Facts:
    found = _facts_of(seen, suspect.pod, suspect.setback.facts)
    return found.model_copy(update={"message": found.message + (f" ({summary})" * bool(summary))})


def _facts_of(seen: Observation, pod: PodHistory, found: Facts) -> Facts:
    written_at = sizes.field_of(found, pod.pod, seen.resource, seen.manifest, seen.kind)
    return about(pod, found).model_copy(update={"written_at": written_at})

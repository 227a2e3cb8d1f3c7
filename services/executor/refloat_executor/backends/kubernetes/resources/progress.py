"""Says what holds up a resource that has not ended, and when not to wait for its operator.

It does no I/O. The operator decides the outcome, and may replace pods and wait for a queue on the
way there. Refloat steps in only where the operator would go on for ever.
"""

from typing import Final

from refloat.plan.manifests import at
from refloat.plan.resource_kinds import holds
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.resources import argo, refusals
from refloat_executor.backends.kubernetes.resources.history import Observation, PodHistory, about
from refloat_executor.backends.kubernetes.resources.status import is_suspended
from refloat_executor.failures import facts

CRASH_LIMIT: Final = 5
"""How often replaceable pods, or those of a kind that is not known, may fail with none working."""
SETS_OF_JOBS: Final = ("JobSet", "TrainJob")
_NO_ROOM: Final = ("Unschedulable", "SchedulingGated")


def trouble(seen: Observation) -> Facts | None:
    """What the resource is waiting for, if anything."""
    if is_suspended(seen.resource, seen.kind):
        reason = at(seen.resource, "status.message") if seen.kind.builtin == "Workflow" else None
        message = f"{seen.name} is suspended" + (f": {reason}" if reason else "")
        return facts("start", "Suspended", message)
    stuck = [
        about(pod, pod.view.trouble)
        for pod in seen.pods
        if pod.view.trouble and _matters(seen, pod)
    ]
    # A pod that only waits for room must not hide one that can never start.
    return min([*stuck, *standing_refusals(seen)], key=lambda f: f.reason in _NO_ROOM, default=None)


def _matters(seen: Observation, pod: PodHistory) -> bool:
    """Whether the resource is held up for as long as this pod is."""
    if pod.is_essential:
        return not seen.is_replaced(pod)
    return not pod.loss and not _can_go_on(seen, seen.groups[pod.group])


def _can_go_on(seen: Observation, equals: list[PodHistory]) -> bool:
    """Whether one of these pods is at work, and the resource does not wait for all of them."""
    awaits_all = at(seen.resource, "status.jobDeploymentStatus") == "Initializing"
    return not awaits_all and any(pod.is_working for pod in equals)


def standing_refusals(seen: Observation) -> list[Facts]:
    """The refusals that the operator has not got past, the latest first."""
    found: list[Facts | None] = []
    is_active = any(pod.is_working for pod in seen.pods)
    for event in sorted(seen.refusals, key=refusals.last_seen, reverse=True):
        when, name = refusals.last_seen(event), refusals.refused_pod(event)
        if is_active and (name is None or seen.now - when > refusals.REPEATED_WITHIN):
            continue
        if name:
            equals = [pod for pod in seen.pods if _is_named_like(pod, name)]
            is_past = _can_go_on(seen, equals) or any(pod.created_at >= when for pod in equals)
        else:
            is_past = any(pod.created_at > when for pod in seen.pods)
        if not is_past and (refusal := refusals.refusal_in(event)):
            if is_active and "exceeded quota" in refusal.message:
                refusal.message += f". The running pods of {seen.name} count towards that quota"
            found.append(refusal)
    if (
        seen.kind.builtin == "Workflow"
    ):  # Argo waits for a full quota, and says so only in the node.
        pending = (n for n in argo.nodes_of(seen.resource).values() if n.get("phase") == "Pending")
        found += (refusals.quoted_refusal(node.get("message") or "") for node in pending)
    return [each for each in found if each]


def _is_named_like(pod: PodHistory, refused: str) -> bool:
    prefix = at(pod.pod, "metadata.generateName")
    return refused.startswith(prefix) if prefix else refused == pod.name


def hopeless_pods(seen: Observation) -> list[PodHistory]:
    """The pods whose failures end the attempt, although the operator would go on."""
    if is_suspended(seen.resource, seen.kind):
        return []
    gives_up = seen.kind.gives_up
    # Kubeflow's operators count only restarts in place towards this, and not the pods they replace.
    limit = at(seen.resource, "spec.runPolicy.backoffLimit")
    if gives_up is not None and holds(gives_up, seen.resource) and limit is None:
        return []
    # When one replica is lost, the others crash and begin again. That is not their own failure.
    losses = sum(bool(pod.loss and not pod.failure) for pod in seen.pods if pod.is_essential)
    hopeless = []
    for equals in seen.groups.values():
        failed = [pod for pod in equals if (pod.failure or pod.crash) and not pod.has_succeeded]
        count = sum(bool(p.failure) + max(p.crashes - p.earlier_crashes, 0) for p in failed)
        if equals[0].is_essential and gives_up is not None:
            is_hidden = any(pod.failure and pod.is_held_by_sidecar for pod in equals)
            is_hopeless = count > losses + (limit or 0) or is_hidden
        else:
            is_hopeless = count >= CRASH_LIMIT and not any(_is_well(pod) for pod in equals)
        if is_hopeless:
            hopeless.append(max(failed, key=lambda pod: pod.created_at))
    return hopeless


def _is_well(pod: PodHistory) -> bool:
    """Whether the pod is at work, has done its work, or has yet to try."""
    return pod.is_working or pod.has_succeeded or pod.setback is None


def lost_dask_pod(seen: Observation) -> Facts | None:
    """The loss of a DaskJob's runner or scheduler, which its operator does not notice.

    The scheduler is replaced, but the new one has none of the work that the runner waits for.
    """
    name = at(seen.resource, "status.jobRunnerPodName") if seen.kind.builtin == "DaskJob" else None
    if name is None:
        return None
    runner = next((pod for pod in seen.pods if pod.name == name), None)
    if runner and not runner.gone:
        for pod in seen.pods if not runner.view.ended else ():
            if pod.is_essential and pod.loss and pod.gone and pod.view.started_at:
                return about(pod, pod.loss.facts)
        return None
    if runner and (setback := runner.setback):
        return about(runner, setback.facts)
    return facts("run", "PodDeleted", f"pod {name}: the pod was deleted")


def stalled_by_sidecars(seen: Observation) -> Facts | None:
    """The failure of a set of Jobs that has more to do, but sees none of its pods end."""
    if seen.kind.builtin not in SETS_OF_JOBS or trouble(seen):
        return None
    present = [pod for pod in seen.pods if not pod.gone]
    is_idle = all(pod.has_succeeded for pod in present)
    return held_by_sidecar(seen) if is_idle and any(p.is_held_by_sidecar for p in present) else None


def held_by_sidecar(seen: Observation) -> Facts:
    message = f"a sidecar keeps {seen.name} from seeing that its pods have ended"
    fix = "Make the sidecar an init container with restartPolicy: Always."
    return facts("run", "InvalidSpec", message, fix=fix)

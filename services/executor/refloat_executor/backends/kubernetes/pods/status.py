"""Reads what a pod's status and events say about its attempt. It does no I/O.

The results are facts, such as a reason and an exit code. Whether they are worth waiting for or
retrying is for the retry service to judge.

A pod's phase is not enough to go by. A helper or a sidecar keeps a pod Running after its work has
ended, and a task that exits with 0 on SIGTERM makes an evicted pod look like a success.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at, containers_of
from refloat.protocol.events import Facts, Resources, Stage
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, FILL, HELPERS, MAIN
from refloat_executor.failures import facts, with_declared_failure

_STARTING: Final = ("ContainerCreating", "PodInitializing")
"""The reasons for which a container waits when nothing is wrong."""
_SETUP_EVENTS: Final = (
    "FailedMount",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "NetworkNotReady",
)
"""Failures that show only as events, while the status says no more than ContainerCreating."""
_CLOCKS_AGREE_WITHIN: Final = timedelta(seconds=10)
"""The skew allowed between a kubelet's clock and the API server's. Both give only whole seconds."""
_BY_KUBELET: Final = "TerminationByKubelet"


@dataclass
class PodView:
    """What one version of a pod means for its attempt."""

    trouble: Facts | None = None
    """What keeps the pod from starting or from going on, such as an image that cannot be pulled."""
    running: Collection[str] = ()
    """The names of the containers that are running."""
    with_logs: Collection[str] = ()
    """The names of the containers that have started, and so have a log."""
    drain_pending: bool = False
    """Whether the drain helper is about to start."""
    started_at: datetime | None = None
    """When the first main container started, by the kubelet's clock."""
    finished_at: datetime | None = None
    ended: bool = False
    """Whether the work is over. Helpers and sidecars may still be running."""
    failure: Facts | None = None
    """Why the work failed, once it has ended."""
    crash: Facts | None = None
    """The last failure of a container, in a pod that restarts its containers."""
    disruption: Facts | None = None
    """Set if the pod is being ended from outside: evicted, deleted or past its deadline."""
    may_be_cut_short: bool = False
    """Whether `disruption` may have ended the work, so that an exit with 0 cannot be trusted.

    It is false only if the work had certainly ended before the containers were signalled.
    """

    @property
    def effective_failure(self) -> Facts | None:
        """The failure, or else the disruption that makes an exit with 0 untrustworthy."""
        if self.failure:
            return self.failure
        return self.disruption if self.ended and self.may_be_cut_short else None

    @property
    def needs_grace(self) -> bool:
        """Whether deleting the pod could interrupt the work, and not only sidecars and helpers."""
        return not (self.ended or (self.trouble and not self.running))


def read_pod(
    pod: Json,
    *,
    gone: bool = False,
    mains: Collection[str] = (MAIN,),
    events: Iterable[Json] = (),
    before_deletion: Json = None,
    withheld: str | None = None,
) -> PodView:
    """Interpret one version of a pod.

    - `gone` says that the pod no longer exists, and that this is its last known version.
    - `mains` are the containers that do the work. When they have ended, the pod counts as ended.
    - `events` are the Kubernetes events of the pod and of its volume claims, oldest first.
    - `before_deletion` is the last version of the pod from before it was deleted.
    - `withheld` is the reason, if there is one, not to quote a container's termination message.
    """
    status = pod.get("status") or {}
    statuses = container_statuses(pod).values()
    states = {each["name"]: each.get("state") or {} for each in statuses}
    exits = {name: states.get(name, {}).get("terminated") for name in mains}
    failed = [name for name, exit in exits.items() if exit and _is_failure(exit)]
    restarts = pod["spec"].get("restartPolicy") != "Never"
    over = gone or status.get("phase") in ("Failed", "Succeeded")
    starts = [each for each in statuses if start_time(each)]
    # A failure ends the work unless the container is restarted. A success needs all of `mains`.
    mains_ended = not restarts if failed else all(exits.values())
    view = PodView(
        running=[name for name, state in states.items() if "running" in state and not gone],
        with_logs=[each["name"] for each in starts],
        drain_pending=not over and _waiting_reason(states.get(DRAIN, {})) in _STARTING,
        started_at=min(
            filter(None, (start_time(s) for s in starts if s["name"] in mains)), default=None
        ),
        finished_at=max(
            filter(None, (_time(e.get("finishedAt")) for e in exits.values() if e)), default=None
        ),
        ended=over or mains_ended,
    )
    stage: Stage = "run" if view.started_at else "start"
    blamed = failed[0] if failed else next(iter(mains))
    view.disruption = _disruption(pod, stage, exits[blamed] or {}, gone)
    if view.disruption:
        view.may_be_cut_short = not _ended_first(pod, before_deletion, mains, view.finished_at)
    if restarts:
        # A container that has just failed has its exit in `state`, and after its restart in
        # `lastState`. An exit that the disruption caused is no crash.
        crashed = {each["name"]: each.get("lastState") or {} for each in statuses}
        if not view.disruption:
            crashed |= {name: states[name] for name in failed}
        crash = _failure(pod, crashed, mains, stage, withheld)
        if crash.exit_code is not None:
            view.crash = crash
    if not view.ended and view.crash and view.crash.reason == "StartError":
        view.trouble = view.crash
    elif not view.ended:
        # Once the work has started, a sidecar that is stuck does not hold it up.
        watched = {n: state for n, state in states.items() if n in mains or not view.started_at}
        view.trouble = _trouble(pod, watched, stage, list(events))
    elif failed or not all(exits.values()):
        own = _failure(pod, states, mains, stage, withheld)
        # A disruption explains an exit better than its code does, unless memory ran out.
        view.failure = view.disruption if view.disruption and own.reason != "OOMKilled" else own
    for found in filter(None, (view.trouble, view.failure, view.crash, view.disruption)):
        found.host = pod["spec"].get("nodeName")
        if found.reason == "Evicted" and not found.container:
            found.container = next(iter(mains))
        found.resources = resources_of(pod, found.container)
    return view


def container_statuses(pod: Json) -> dict[str, Json]:
    """The status of each container by name, including the init containers."""
    status = pod.get("status") or {}
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return {each["name"]: each for each in statuses}


def may_run(pod: Json) -> bool:
    """Whether any of the user's containers may be running, or may yet start.

    It is false once the kubelet has said that they have all ended, or if the pod was never given a
    host.
    """
    if not pod["spec"].get("nodeName") or at(pod, "status.phase") in ("Failed", "Succeeded"):
        return False
    statuses = container_statuses(pod)
    return pod["spec"].get("restartPolicy") != "Never" or not all(
        at(statuses.get(container["name"]), "state.terminated")
        for _, container in containers_of(pod["spec"])
        if container["name"] not in HELPERS
    )


def _is_failure(exit: Json) -> bool:
    """Whether an exit is a failure. The code can be 0 when only a child ran out of memory."""
    return bool(exit["exitCode"] != 0 or exit.get("reason") == "OOMKilled")


def start_time(status: Json) -> datetime | None:
    """When a container last started, or None if it never has."""
    state, last = status.get("state") or {}, status.get("lastState") or {}
    run = state.get("running") or state.get("terminated") or last.get("terminated") or {}
    return _time(run.get("startedAt"))


def _disruption(pod: Json, stage: Stage, exit: Json, gone: bool) -> Facts | None:
    """The facts of whatever is ending the pod from outside, if anything is."""
    status, code = pod.get("status") or {}, exit.get("exitCode")
    target = _disruption_target(status)
    deleted = gone or pod["metadata"].get("deletionTimestamp")
    # The condition alone is only an intention, which may never be carried out. So it counts only if
    # the pod is also being deleted, or a container has been ended.
    carried_out = deleted or code or status.get("phase") == "Failed"
    carried_out = carried_out or (exit and target.get("reason") == _BY_KUBELET)
    if reason := status.get("reason") or (carried_out and target.get("reason")):
        message = status.get("message") or target.get("message") or reason
        return facts(stage, reason, message, exit_code=code, disruption=target.get("reason"))
    return facts(stage, "PodDeleted", "the pod was deleted", exit_code=code) if deleted else None


def _disruption_target(status: Json) -> Json:
    """The condition with which Kubernetes, or else Kueue, says why it will end the pod."""
    by_kueue = condition(status, "TerminationTarget", "True")
    return condition(status, "DisruptionTarget", "True") or by_kueue or {}


def _ended_first(
    pod: Json, before_deletion: Json, mains: Collection[str], finished_at: datetime | None
) -> bool:
    """Whether the main containers had certainly ended before anything signalled them."""
    metadata, status = pod["metadata"], pod.get("status") or {}
    target = _disruption_target(status)
    if status.get("reason") or target.get("reason") == _BY_KUBELET:
        # The kubelet kills the containers first and sets the status afterwards, so the times prove
        # nothing.
        return False
    before = container_statuses(before_deletion or {})
    if all(at(before.get(name), "state.terminated") for name in mains):
        return True
    signalled_at = [_time(target.get("lastTransitionTime"))]
    # `deletionTimestamp` is the time of the delete plus its grace period. A final delete with a
    # grace of 0 or 1 may have overwritten both, and then tells nothing of the first.
    if (grace := metadata.get("deletionGracePeriodSeconds", 0)) > 1:
        signalled_at += [
            datetime.fromisoformat(metadata["deletionTimestamp"]) - timedelta(seconds=grace)
        ]
    first = min(filter(None, signalled_at), default=None)
    return bool(first and finished_at and finished_at + _CLOCKS_AGREE_WITHIN < first)


def _failure(
    pod: Json, states: dict[str, Json], mains: Collection[str], stage: Stage, withheld: str | None
) -> Facts:
    """The facts of the first container in `states` that failed."""
    # Init containers come first, because `main` never runs if one fails. An init container with a
    # `restartPolicy` is a sidecar, whose exit never counts.
    inits = [
        c["name"] for c in pod["spec"].get("initContainers") or () if not c.get("restartPolicy")
    ]
    for name in (*inits, *mains):
        exit = states.get(name, {}).get("terminated")
        if exit is None or not _is_failure(exit):
            continue
        reason = exit.get("reason") or "Error"
        code = exit["exitCode"]
        message = exit.get("message", "")
        if name == FILL:
            return facts(stage, "HelperFailed", f"{FILL} ended: {reason}, exit code {code}")
        found = facts(stage, reason, message.strip() or reason, exit_code=code, container=name)
        if reason == "OOMKilled":
            limit = (resources_of(pod, name) or Resources()).limits.get("memory")
            found.message = "ran out of memory" + (f" at {limit}" if limit else "")
        elif reason == "Error":
            found.message = f"exited with code {code}"
            found = with_declared_failure(found, message)
            if message and withheld:
                found.message = f"exited with code {code}. Its message is withheld: {withheld}"
                found.traceback = ""
        if name != MAIN:
            found.message = f"container {name}: {found.message}"
        return found
    return facts(stage, "PodFailed", "the pod ended, and its status does not say why")


def _trouble(pod: Json, states: dict[str, Json], stage: Stage, events: list[Json]) -> Facts | None:
    """What holds up a pod that has not ended, if anything does."""
    status = pod.get("status") or {}
    if unscheduled := condition(status, "PodScheduled", "False"):
        message = unscheduled.get("message", "")
        claims = [e for e in events if e["involvedObject"]["kind"] == "PersistentVolumeClaim"]
        if "unbound" in message and claims and claims[-1]["reason"] == "ProvisioningFailed":
            return facts(stage, "ProvisioningFailed", claims[-1]["message"])
        return facts(stage, unscheduled.get("reason", ""), message)
    # Only the node controller marks a pod unready while its containers are ready, which it does
    # when the kubelet stops reporting. A readiness gate would look the same.
    unready = condition(status, "Ready", "False") and condition(status, "ContainersReady", "True")
    if status.get("phase") == "Unknown" or (unready and not pod["spec"].get("readinessGates")):
        return facts(stage, "NodeLost", f"the node {pod['spec'].get('nodeName')} does not answer")
    for name, state in states.items():
        if (reason := _waiting_reason(state)) and reason not in _STARTING:
            return facts(stage, reason, state["waiting"].get("message", ""), container=name)
    own = [e for e in events if e["involvedObject"].get("uid") == pod["metadata"].get("uid")]
    if stage == "start" and own and own[-1]["reason"] in _SETUP_EVENTS:
        return facts(stage, own[-1]["reason"], own[-1].get("message", ""))
    # kube-scheduler sets no condition on a pod whose ResourceClaim does not exist.
    if own and own[-1]["reason"] == "FailedResourceClaimCreation" and not status.get("conditions"):
        return facts(stage, "Unschedulable", own[-1].get("message", ""))
    return None


def resources_of(pod: Json, container: str | None) -> Resources | None:
    found = (each for _, each in containers_of(pod["spec"]) if each["name"] == container)
    return next((Resources.model_validate(each.get("resources") or {}) for each in found), None)


def _waiting_reason(state: Json) -> str:
    """Why a container is waiting, if it is."""
    return str((state.get("waiting") or {}).get("reason") or "")


def condition(status: Json, kind: str, value: str) -> Json:
    """The condition of this type in `status`, if it has this value."""
    conditions = status.get("conditions") or ()
    return next((c for c in conditions if (c.get("type"), c.get("status")) == (kind, value)), None)


def _time(stamp: str | None) -> datetime | None:
    # Kubernetes gives a container that never started a start time in 1970.
    return datetime.fromisoformat(stamp) if stamp and not stamp.startswith("1970") else None


def keep_pull_error(known: Facts | None, trouble: Facts) -> Facts:
    """Return `trouble`, unless it is only the back-off that follows the `known` pull error.

    The kubelet alternates between ErrImagePull and ImagePullBackOff, and the back-off may not say
    why the pull failed.
    """
    backing_off = trouble.reason == "ImagePullBackOff"
    return known if known and backing_off and known.reason == "ErrImagePull" else trouble

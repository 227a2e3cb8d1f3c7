"""What a pod's status says about its attempt. These are facts; the retry service judges them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at, containers_of
from refloat.protocol.events import Facts, Resources, Stage
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, FILL, HELPERS, MAIN
from refloat_executor.failures import facts, with_declaration

_NORMAL_WAITING: Final = ("", "ContainerCreating", "PodInitializing")
_SETUP_EVENTS: Final = (
    "FailedMount",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "NetworkNotReady",
)
_CLOCKS_AGREE_WITHIN: Final = timedelta(seconds=10)
"""A node's clock and the API server's, both of which tell only whole seconds."""
_BY_KUBELET: Final = "TerminationByKubelet"


@dataclass
class PodView:
    trouble: Facts | None = None
    """What keeps it from starting, or from going on."""
    running: Collection[str] = ()
    """The containers that are."""
    with_logs: Collection[str] = ()
    """The containers that have a log."""
    drain_pending: bool = False
    started_at: datetime | None = None
    finished_at: datetime | None = None
    ended: bool = False
    failure: Facts | None = None
    crash: Facts | None = None
    """How a container that the pod restarts last failed."""
    taken: Facts | None = None
    """Set if the platform, or someone, is taking the pod away."""
    obeyed: bool = False
    """False only if it had certainly ended before that, so that an exit with 0 can be trusted."""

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
    """`mains` are the containers whose end is the pod's. `events` come oldest first.

    `undeleted` is the last version of the pod from before its deletion. `withheld` is the reason
    not to repeat what a container wrote as its termination message.
    """
    status = pod.get("status") or {}
    statuses = container_statuses(pod).values()
    states = {each["name"]: each.get("state") or {} for each in statuses}
    exits = {name: states.get(name, {}).get("terminated") for name in mains}
    failed = [name for name, exit in exits.items() if exit and _is_failure(exit)]
    restarts = pod["spec"].get("restartPolicy") != "Never"
    over = gone or status.get("phase") in ("Failed", "Succeeded")
    starts = [each for each in statuses if start_time(each)]
    view = PodView(
        running=[name for name, state in states.items() if "running" in state and not gone],
        with_logs=[each["name"] for each in starts],
        drain_pending=not over and _waiting_reason(states.get(DRAIN, {})) in _NORMAL_WAITING[1:],
        started_at=min(
            filter(None, (start_time(s) for s in starts if s["name"] in mains)), default=None
        ),
        finished_at=max(
            filter(None, (_time(e.get("finishedAt")) for e in exits.values() if e)), default=None
        ),
        ended=over or (not restarts if failed else all(exits.values())),
    )
    stage: Stage = "run" if view.started_at else "start"
    view.taken = _taken(pod, stage, exits[(failed or [*mains])[0]] or {}, gone)
    if view.taken:
        view.obeyed = not _ended_first(pod, before_deletion, mains, view.finished_at)
    last_states = {each["name"]: each.get("lastState") or {} for each in statuses}
    crashed = {
        name: states[name] if name in failed and not view.taken else last
        for name, last in last_states.items()
    }
    if restarts and (crash := _failure(pod, crashed, mains, stage, withheld)).exit_code is not None:
        view.crash = crash
    if not view.ended and view.crash and view.crash.reason == "StartError":
        view.trouble = view.crash
    elif not view.ended:
        watched = {n: state for n, state in states.items() if n in mains or not view.started_at}
        view.trouble = _trouble(pod, watched, stage, list(events))
    elif failed or not all(exits.values()):
        own = _failure(pod, states, mains, stage, withheld)
        view.failure = own if own.reason == "OOMKilled" else view.taken or own
    for found in filter(None, (view.trouble, view.failure, view.crash, view.taken)):
        found.host = pod["spec"].get("nodeName")
        found.container = found.container or (
            next(iter(mains)) if found.reason == "Evicted" else None
        )
        found.resources = _resources(pod, found.container)
    return view


def container_statuses(pod: Json) -> dict[str, Json]:
    status = pod.get("status") or {}
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return {each["name"]: each for each in statuses}


def may_run(pod: Json) -> bool:
    """False once its node has said that all its work has ended, or if it never had a node."""
    if not pod["spec"].get("nodeName") or at(pod, "status.phase") in ("Failed", "Succeeded"):
        return False
    statuses = container_statuses(pod)
    return pod["spec"].get("restartPolicy") != "Never" or not all(
        at(statuses.get(container["name"]), "state.terminated")
        for _, container in containers_of(pod["spec"])
        if container["name"] not in HELPERS
    )


def _is_failure(exit: Json) -> bool:
    return bool(exit["exitCode"] != 0 or exit.get("reason") == "OOMKilled")


def start_time(status: Json) -> datetime | None:
    state, last = status.get("state") or {}, status.get("lastState") or {}
    run = state.get("running") or state.get("terminated") or last.get("terminated") or {}
    return _time(run.get("startedAt"))


def _taken(pod: Json, stage: Stage, exit: Json, gone: bool) -> Facts | None:
    status, code = pod.get("status") or {}, exit.get("exitCode")
    disruption = condition(status, "DisruptionTarget", "True") or {}
    deleted = gone or pod["metadata"].get("deletionTimestamp")
    # The condition alone is only an intention, which may come to nothing.
    carried_out = deleted or code or status.get("phase") == "Failed"
    carried_out = carried_out or (exit and disruption.get("reason") == _BY_KUBELET)
    if reason := status.get("reason") or (carried_out and disruption.get("reason")):
        message = status.get("message") or disruption.get("message") or reason
        return facts(stage, reason, message, exit_code=code, disruption=disruption.get("reason"))
    return facts(stage, "PodDeleted", "the pod was deleted", exit_code=code) if deleted else None


def _ended_first(
    pod: Json, before_deletion: Json, mains: Collection[str], finished_at: datetime | None
) -> bool:
    """Whether its containers had certainly ended before anything told them to."""
    metadata, status = pod["metadata"], pod.get("status") or {}
    disruption = condition(status, "DisruptionTarget", "True") or {}
    if status.get("reason") or disruption.get("reason") == _BY_KUBELET:
        return False  # The kubelet ends the containers first, and says so only afterwards.
    before = container_statuses(before_deletion or {})
    if all(at(before.get(name), "state.terminated") for name in mains):
        return True
    signalled_at = [_time(disruption.get("lastTransitionTime"))]
    # The last delete, whose grace is 0 or 1, may overwrite the time of the first.
    if (grace := metadata.get("deletionGracePeriodSeconds", 0)) > 1:
        signalled_at += [
            datetime.fromisoformat(metadata["deletionTimestamp"]) - timedelta(seconds=grace)
        ]
    first = min(filter(None, signalled_at), default=None)
    return bool(first and finished_at and finished_at + _CLOCKS_AGREE_WITHIN < first)


def _failure(
    pod: Json, states: dict[str, Json], mains: Collection[str], stage: Stage, withheld: str | None
) -> Facts:
    # An init container that failed comes before `main`, which never ran. A sidecar never counts.
    inits = [
        c["name"] for c in pod["spec"].get("initContainers") or () if not c.get("restartPolicy")
    ]
    for name in (*inits, *mains):
        exit = states.get(name, {}).get("terminated")
        if exit is None or not _is_failure(exit):
            continue
        reason, code, message = (
            exit.get("reason") or "Error",
            exit["exitCode"],
            exit.get("message", ""),
        )
        if name == FILL:
            return facts(stage, "HelperFailed", f"{FILL} ended: {reason}, exit code {code}")
        found = facts(stage, reason, message.strip() or reason, exit_code=code, container=name)
        if reason == "OOMKilled":
            limit = (_resources(pod, name) or Resources()).limits.get("memory")
            found.message = "ran out of memory" + (f" at {limit}" if limit else "")
        elif reason == "Error":
            found.message = f"exited with code {code}"
            found = with_declaration(found, message)
            if message and withheld:
                found.message = f"exited with code {code}. Its message is withheld: {withheld}"
        found.message = found.message if name == MAIN else f"container {name}: {found.message}"
        return found
    return facts(stage, "PodFailed", "the pod ended, and its status does not say why")


def _trouble(pod: Json, states: dict[str, Json], stage: Stage, events: list[Json]) -> Facts | None:
    status = pod.get("status") or {}
    if unscheduled := condition(status, "PodScheduled", "False"):
        message = unscheduled.get("message", "")
        claims = [e for e in events if e["involvedObject"]["kind"] == "PersistentVolumeClaim"]
        if "unbound" in message and claims and claims[-1]["reason"] == "ProvisioningFailed":
            return facts(stage, "ProvisioningFailed", claims[-1]["message"])
        return facts(stage, unscheduled.get("reason", ""), message)
    # Only the node controller marks a pod unready while its containers are ready.
    unready = condition(status, "Ready", "False") and condition(status, "ContainersReady", "True")
    if status.get("phase") == "Unknown" or (unready and not pod["spec"].get("readinessGates")):
        return facts(stage, "NodeLost", f"the node {pod['spec'].get('nodeName')} does not answer")
    for name, state in states.items():
        if (reason := _waiting_reason(state)) not in _NORMAL_WAITING:
            return facts(stage, reason, state["waiting"].get("message", ""), container=name)
    own = [e for e in events if e["involvedObject"].get("uid") == pod["metadata"].get("uid")]
    if stage == "start" and own and own[-1]["reason"] in _SETUP_EVENTS:
        return facts(stage, own[-1]["reason"], own[-1].get("message", ""))
    # The scheduler sets no condition on a pod whose resource claim does not exist.
    if own and own[-1]["reason"] == "FailedResourceClaimCreation" and not status.get("conditions"):
        return facts(stage, "Unschedulable", own[-1].get("message", ""))
    return None


def _resources(pod: Json, container: str | None) -> Resources | None:
    found = (each for _, each in containers_of(pod["spec"]) if each["name"] == container)
    return next((Resources.model_validate(each.get("resources") or {}) for each in found), None)


def _waiting_reason(state: Json) -> str:
    """Why a container is waiting, if it is."""
    return str((state.get("waiting") or {}).get("reason") or "")


def condition(status: Json, kind: str, value: str) -> Json:
    conditions = status.get("conditions") or ()
    return next((c for c in conditions if (c.get("type"), c.get("status")) == (kind, value)), None)


def _time(stamp: str | None) -> datetime | None:
    # A container that never started is said to have started in 1970.
    return datetime.fromisoformat(stamp) if stamp and not stamp.startswith("1970") else None


def keep_pull_error(known: Facts | None, trouble: Facts) -> Facts:
    """Backing off says less than the error before it, so that error is kept."""
    backing_off = trouble.reason == "ImagePullBackOff"
    return known if known and backing_off and known.reason == "ErrImagePull" else trouble

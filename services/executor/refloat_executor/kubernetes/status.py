"""What a pod's status says about its attempt. These are facts; the retry service judges them."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Final

from refloat.events import Facts, Stage
from refloat.model import Json
from refloat_executor.failures import facts
from refloat_executor.kubernetes.manifest import DRAIN, FILL, MAIN

_ON_ITS_WAY: Final = ("", "ContainerCreating", "PodInitializing")


@dataclass
class PodView:
    trouble: Facts | None = None
    """What keeps it from starting."""
    running: Collection[str] = ()
    """The containers that are."""
    drain_pending: bool = False
    started_at: datetime | None = None
    finished_at: datetime | None = None
    ended: bool = False
    failure: Facts | None = None
    taken: Facts | None = None
    """Set if the platform, or someone, is taking the pod away."""


def read_pod(pod: Json, *, gone: bool = False) -> PodView:
    status = pod.get("status") or {}
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    states = {each["name"]: each.get("state") or {} for each in statuses}
    main = states.get(MAIN, {})
    exit = main.get("terminated")
    over = gone or status.get("phase") in ("Failed", "Succeeded")
    view = PodView(
        running=[name for name, state in states.items() if "running" in state and not gone],
        drain_pending=not over and _reason(states.get(DRAIN, {})) in _ON_ITS_WAY[1:],
        started_at=_time((main.get("running") or exit or {}).get("startedAt")),
        finished_at=_time((exit or {}).get("finishedAt")),
        ended=over or exit is not None,
    )
    stage: Stage = "run" if view.started_at else "start"
    view.taken = _taken(pod, stage, exit or {}, gone)
    if not view.ended:
        view.trouble = None if view.started_at else _trouble(status, states)
    elif exit is None or exit["exitCode"] != 0 or exit.get("reason") == "OOMKilled":
        out_of_memory = exit is not None and exit.get("reason") == "OOMKilled"
        view.failure = (None if out_of_memory else view.taken) or _failure(states, stage)
    return view


def _taken(pod: Json, stage: Stage, exit: Json, gone: bool) -> Facts | None:
    status, code = pod.get("status") or {}, exit.get("exitCode")
    disruption = _condition(status, "DisruptionTarget", "True") or {}
    reason = status.get("reason") or disruption.get("reason")
    if reason:
        message = status.get("message") or disruption.get("message") or reason
        return facts(stage, reason, message, exit_code=code, disruption=disruption.get("reason"))
    if gone or pod.get("metadata", {}).get("deletionTimestamp"):
        return facts(stage, "PodDeleted", "the pod was deleted", exit_code=code)
    return None


def _failure(states: dict[str, Json], stage: Stage) -> Facts:
    # In order, so that an init container which failed is found before `main`, which never ran.
    for name, state in states.items():
        exit = state.get("terminated")
        if exit is None or name == DRAIN or exit.get("reason") == "Completed":
            continue
        reason, code = exit.get("reason") or "Error", exit["exitCode"]
        if name == FILL:
            return facts(stage, "HelperFailed", f"{FILL} ended: {reason}, exit code {code}")
        message = "ran out of memory" if reason == "OOMKilled" else f"exited with code {code}"
        if exit.get("message"):
            message = exit["message"] if reason != "Error" else f"{message}: {exit['message']}"
        prefix = "" if name == MAIN else f"container {name}: "
        return facts(stage, reason, prefix + message.strip(), exit_code=code)
    return facts(stage, "PodFailed", "the pod ended, and its status does not say why")


def _trouble(status: Json, states: dict[str, Json]) -> Facts | None:
    if unscheduled := _condition(status, "PodScheduled", "False"):
        return facts("start", unscheduled.get("reason", ""), unscheduled.get("message", ""))
    for state in states.values():
        if (reason := _reason(state)) not in _ON_ITS_WAY:
            return facts("start", reason, state["waiting"].get("message", ""))
    return None


def _reason(state: Json) -> str:
    """Why a container is waiting, if it is."""
    return str((state.get("waiting") or {}).get("reason") or "")


def _condition(status: Json, kind: str, value: str) -> Json:
    conditions = status.get("conditions") or ()
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, value)), None)


def _time(stamp: str | None) -> datetime | None:
    # A container that never started is said to have started in 1970.
    return datetime.fromisoformat(stamp) if stamp and not stamp.startswith("1970") else None

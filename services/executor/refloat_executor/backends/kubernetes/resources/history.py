"""Remembers what has happened to each pod of a resource. It does no I/O.

A pod's latest version is not enough. An operator deletes the pods of a failed resource, after which
they all look alike, and it gives a replacement the name of the pod that was lost.
"""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from refloat.common.model import Json
from refloat.plan.manifests import at, version_of
from refloat.plan.resource_kinds import Kind
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.pods.status import PodView, container_statuses, read_pod
from refloat_executor.backends.kubernetes.resources.status import is_replaceable, main_containers


@dataclass(eq=False)
class Setback:
    """A failure of a pod's own, or the pod's loss to something outside it."""

    facts: Facts
    order: int
    """The resourceVersion at which it was first seen, which orders it among the other pods'."""
    at: datetime | None


@dataclass(eq=False)
class PodHistory:
    pod: Json
    """The latest version."""
    mains: list[str]
    is_essential: bool
    view: PodView = field(default_factory=PodView)
    gone: bool = False
    failure: Setback | None = None
    """The failure that ended the pod."""
    loss: Setback | None = None
    """The eviction, deletion or silence of its host that began before the pod's work had ended."""
    crash: Setback | None = None
    """The latest failure of a container that is restarted."""
    crashes: int = 0
    earlier_crashes: int = 0
    """The crashes that the pod had got over when this executor adopted the attempt."""

    @classmethod
    def of(cls, pod: Json, manifest: Json, kind: Kind, *, adopted: bool = False) -> "PodHistory":
        is_essential = not is_replaceable(pod, manifest, kind)
        history = cls(pod, main_containers(pod, manifest, kind), is_essential)
        if adopted:
            counts = (each.get("restartCount", 0) for each in container_statuses(pod).values())
            history.earlier_crashes = max(counts, default=0)
        return history

    def observe(
        self,
        pod: Json,
        *,
        gone: bool = False,
        events: Collection[Json] = (),
        before_deletion: Json = None,
        withheld: str | None = None,
    ) -> None:
        """Take the pod's latest version. The arguments are those of `read_pod`."""
        self.pod, self.gone = pod, gone
        self.view = read_pod(
            pod,
            gone=gone,
            mains=self.mains,
            events=events,
            before_deletion=before_deletion,
            withheld=withheld,
        )
        if self.view.disruption and before_deletion:
            earlier = read_pod(before_deletion, mains=self.mains, withheld=withheld)
            self._note_failures(before_deletion, earlier)
        self._note_failures(pod, self.view)
        view = self.view
        if view.disruption and (not view.ended or view.failure or view.may_be_cut_short):
            # Nobody knows when a pod went whose deletion was not seen, so it is taken to be last.
            order = sys.maxsize if gone and not _deleted_at(pod) else version_of(pod)
            first = self.loss or Setback(view.disruption, order, _deleted_at(pod))
            self.loss = Setback(view.disruption, first.order, first.at or view.finished_at)
        elif view.trouble and view.trouble.reason == "NodeLost":
            self.loss = self.loss or Setback(view.trouble, version_of(pod), None)
        else:
            self.loss = None

    def _note_failures(self, pod: Json, view: PodView) -> None:
        if view.failure and view.failure is not view.disruption:
            order = self.failure.order if self.failure else version_of(pod)
            self.failure = Setback(view.failure, order, view.finished_at)
        if view.crash:
            status = container_statuses(pod)[view.crash.container or ""]
            exit = at(status, "state.terminated")
            is_down = at(status, "state.waiting") or at(exit, "exitCode")
            count = status.get("restartCount", 0) + bool(is_down and not view.disruption)
            if count > self.crashes:
                ended = at(exit or at(status, "lastState.terminated"), "finishedAt")
                when = datetime.fromisoformat(ended) if ended else None
                self.crash, self.crashes = Setback(view.crash, version_of(pod), when), count

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def created_at(self) -> datetime:
        return datetime.fromisoformat(self.pod["metadata"]["creationTimestamp"])

    def label(self, name: str) -> str | None:
        return (at(self.pod, "metadata.labels") or {}).get(name)

    @property
    def group(self) -> str:
        """What a pod has in common with its replacement, and with its equals."""
        named = self.label("dask.org/workergroup-name") or self.label("tekton.dev/taskRun")
        spark = self.label("spark-role")
        return str(named or spark or at(self.pod, "metadata.generateName") or self.name)

    @property
    def setback(self) -> Setback | None:
        """What ended the pod or is ending it, or else its latest crash."""
        return self.failure or self.loss or (None if self.has_succeeded else self.crash)

    @property
    def has_succeeded(self) -> bool:
        return self.view.ended and not (self.failure or self.loss or self.view.failure)

    @property
    def is_held_by_sidecar(self) -> bool:
        """Whether the pod's work has ended while a sidecar runs that the kubelet will not stop."""
        ordinary = {each["name"] for each in self.pod["spec"]["containers"]} - {DRAIN}
        return self.view.ended and not self.loss and not ordinary.isdisjoint(self.view.running)

    @property
    def is_working(self) -> bool:
        is_up = set(self.mains) <= set(self.view.running)
        return is_up and not (self.view.trouble or self.loss)


@dataclass
class Observation:
    """A resource and all that is known of its pods, at one moment."""

    resource: Json
    manifest: Json
    kind: Kind
    pods: Sequence[PodHistory]
    refusals: Sequence[Json]
    """The events in which the resource's operator says that it could not create something."""
    now: datetime
    gone: bool = False
    withheld: str | None = None
    """The reason, if there is one, not to quote what the operator has copied from a pod."""

    def __post_init__(self) -> None:
        if self.kind.builtin == "RayJob":
            self.pods = [pod for pod in self.pods if not self._is_of_an_earlier_try(pod)]

    def _is_of_an_earlier_try(self, pod: PodHistory) -> bool:
        """KubeRay begins a retry, or a resumed job, with a new cluster and a new submitter."""
        status = self.resource.get("status") or {}
        if cluster := pod.label("ray.io/cluster"):
            return cluster != (status.get("rayClusterName") or cluster)
        began = status.get("startTime")
        return bool(pod.gone and began and pod.created_at < datetime.fromisoformat(began))

    @property
    def name(self) -> str:
        return f"{self.kind.name} {self.resource['metadata']['name']}"

    @cached_property
    def groups(self) -> dict[str, list[PodHistory]]:
        groups: dict[str, list[PodHistory]] = {}
        for pod in self.pods:
            groups.setdefault(pod.group, []).append(pod)
        return groups

    def successors(self, pod: PodHistory) -> list[PodHistory]:
        """The pods that may have been made in place of this one."""
        return [
            other
            for other in self.groups[pod.group]
            if other.created_at > pod.created_at or (other.name == pod.name and not other.gone)
            if other is not pod
        ]

    def is_replaced(self, pod: PodHistory) -> bool:
        return bool((pod.failure or pod.loss) and self.successors(pod))


def _deleted_at(pod: Json) -> datetime | None:
    metadata = pod["metadata"]
    if not (due := metadata.get("deletionTimestamp")):
        return None
    grace = timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
    return datetime.fromisoformat(due) - grace


def about(pod: PodHistory, found: Facts) -> Facts:
    """Return the facts with the name of the pod that they are about."""
    return found.model_copy(update={"message": f"pod {pod.name}: {found.message}", "pod": pod.name})

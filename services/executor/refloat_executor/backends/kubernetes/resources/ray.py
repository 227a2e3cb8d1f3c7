"""Reads what Ray says in a RayJob's status. No pod shows how the user's code has ended."""

import re
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.pods.status import resources_of
from refloat_executor.backends.kubernetes.resources.history import Observation, PodHistory
from refloat_executor.failures import facts

_EXITED: Final = re.compile(r"entrypoint command failed with exit code (-?\d+)[^\n]*\n?(.*)", re.S)
_OUT_OF_MEMORY: Final = re.compile(r"node running low on memory.*?\(IP: ([^,]+),", re.S)
_TAIL_LINES: Final = 20


def failed_entrypoint(seen: Observation) -> tuple[PodHistory | None, Facts] | None:
    """Why Ray says that the job has failed or was stopped, and the pod that it blames, if any."""
    has_failed = at(seen.resource, "status.jobStatus") in ("FAILED", "STOPPED")
    if not has_failed or has_lost_the_job(seen.resource):
        return None
    message = str(at(seen.resource, "status.message") or "")
    if short := _OUT_OF_MEMORY.search(message):
        # Ray kills a task before the kernel would. On a shared cluster the pod is not ours.
        pod = next((p for p in seen.pods if at(p.pod, "status.podIP") == short[1]), None)
        if pod is None:
            text = f"{seen.name} ran out of memory on the Ray node {short[1]}"
            return None, facts("run", "OOMKilled", text, written_at="")
        container = pod.mains[0]
        had = resources_of(pod.pod, container)
        limit = had and had.limits.get("memory")
        text = "Ray ran out of memory" + (f" at {limit}" if limit else "")
        return pod, facts("run", "OOMKilled", text, container=container, resources=had)
    if exited := _EXITED.search(message):
        tail = "" if seen.withheld else "\n".join(exited[2].splitlines()[-_TAIL_LINES:])
        text = f"{seen.name}: the entrypoint exited with code {exited[1]}"
        return None, facts("run", "Error", text, exit_code=int(exited[1]), log_tail=tail)
    shown = f"its message is withheld: {seen.withheld}" if seen.withheld else message
    return None, facts("run", "ResourceFailed", f"{seen.name} failed: {shown}")


def has_lost_the_job(resource: Json) -> bool:
    """Whether KubeRay has failed a job that Ray had accepted, and of which Ray reported no end."""
    status = resource.get("status") or {}
    if status.get("reason") == "JobDeploymentStatusTransitionGracePeriodExceeded":
        return "did not reach terminal state" in status.get("message", "")
    return status.get("reason") == "AppFailed" and status.get("jobStatus") in ("PENDING", "RUNNING")

"""Reads a resource and its pods: which containers count, why it failed, and its outputs.

It does no I/O.
"""

from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.expressions import cel
from refloat.plan.manifests import at, pod_specs
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import REPLICA_TYPE, Kind, evaluate_on
from refloat_executor.backends.kubernetes.pods.manifest import DEFAULT_CONTAINER, DRAIN
from refloat_executor.backends.kubernetes.pods.status import condition
from refloat_executor.backends.kubernetes.resources import argo
from refloat_executor.failures import Failed, facts

_PREFIX_OF_MAINS: Final = {"PipelineRun": "step-", "SparkApplication": "spark-kubernetes-"}
_RAY_SUBMITTER: Final = "ray-job-submitter"


def main_containers(pod: Json, manifest: Json, kind: Kind) -> list[str]:
    """The containers that do the pod's work. The rest are sidecars, written or injected.

    The first choice is the kind's `container`, then the pod's default container, and then one named
    "main". Without any of these, all the containers that the user wrote count.
    """
    names = [each["name"] for each in pod["spec"]["containers"] if each["name"] != DRAIN]
    chosen = (
        kind.container,
        (at(pod, "metadata.annotations") or {}).get(DEFAULT_CONTAINER),
        "main",
    )
    prefix = _PREFIX_OF_MAINS.get(kind.builtin)
    if prefix and (prefixed := [name for name in names if name.startswith(prefix)]):
        return prefixed
    written = {
        c.get("name") for _, spec in pod_specs(manifest, kind) for c in spec.get("containers", ())
    }
    for name in chosen:
        if name in names:
            return [str(name)]
    own = [name for name in names if name in written]
    # In Ray's SidecarMode, KubeRay adds the container that runs the job to the head's pod.
    return [*own, *(name for name in names if name == _RAY_SUBMITTER and name not in own)] or names


def is_one_pod(manifest: Json, kind: Kind) -> bool:
    """Whether the resource runs only one pod at a time, to one completion."""
    counts = {at(manifest, f"spec.{key}") for key in ("completions", "parallelism")}
    return kind.is_pod or (kind.is_job and counts <= {None, 1})


def completions_of(job: Json) -> int:
    """How many pods of a Job must succeed."""
    return int(at(job, "spec.completions") or at(job, "spec.parallelism") or 1)


def is_replaceable(pod: Json, manifest: Json, kind: Kind) -> bool:
    """Whether the resource can lose this pod and still succeed."""
    labels = at(pod, "metadata.labels") or {}
    if kind.builtin == "TFJob" and at(manifest, "spec.enableDynamicWorker"):
        return bool(labels.get(REPLICA_TYPE) == "worker")
    return any(
        all(label in labels and value in ("*", labels[label]) for label, value in row.items())
        for row in kind.replaceable
    )


def is_suspended(found: Json, kind: Kind) -> bool:
    """Whether the object is held back, in any of the ways that the known kinds have."""
    held = at(found, "spec.suspend") or at(found, "spec.runPolicy.suspend")
    is_postponed = kind.builtin == "Workflow" and at(found, "status.phase") == "Pending"
    return held is True or is_postponed or at(found, "spec.status") == "PipelineRunPending"


def reported_failure(found: Json, kind: Kind) -> tuple[str, str]:
    """The reason and the message that a failed object gives in its status."""
    if kind.builtin == "Workflow":
        return "", argo.failure_message(found)
    status = found.get("status") or {}
    failed: Json = None
    if isinstance(status.get("conditions"), list):
        failed = condition(status, "Failed", "True") or condition(status, "Succeeded", "False")
    failed = failed or {}
    reason = str(failed.get("reason") or status.get("reason") or "")
    return reason, str(failed.get("message") or at(found, kind.message) or "")


def read_outputs(resource: Resource, found: Json) -> dict[str, Json]:
    """Evaluate the resource's `outputs` against the object, or raise Failed."""
    outputs = {}
    for name, source in resource.outputs.items():
        try:
            outputs[name] = evaluate_on(source, found)
        except Invalid as error:
            reason = "OutputMissing" if isinstance(error, cel.Missing) else "InvalidInput"
            fix = error.fix or "Read a field that the resource has when it succeeds."
            raise Failed(
                facts("collect", reason, f"output {name}: {error.message}", fix=fix)
            ) from None
    return outputs

"""Reads a resource and its pods: which containers count, why it failed, and its outputs.

It does no I/O. The few rules for particular kinds that the table of kinds cannot express are here.
"""

import re
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.expressions import cel
from refloat.plan.manifests import at, pod_specs
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import Kind, evaluate_on
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.pods.status import condition
from refloat_executor.failures import Failed, facts

_DEFAULT_CONTAINER: Final = "kubectl.kubernetes.io/default-container"


def main_containers(pod: Json, manifest: Json, kind: Kind) -> list[str]:
    """The containers that do the pod's work. The rest are sidecars, written or injected.

    The first choice is the kind's `container`, then the pod's default container, and then one named
    "main". Without any of these, all the containers that the user wrote count.
    """
    names = [each["name"] for each in pod["spec"]["containers"] if each["name"] != DRAIN]
    chosen = (
        kind.container,
        (at(pod, "metadata.annotations") or {}).get(_DEFAULT_CONTAINER),
        "main",
    )
    written = {
        c.get("name") for _, spec in pod_specs(manifest, kind) for c in spec.get("containers", ())
    }
    for name in chosen:
        if name in names:
            return [str(name)]
    return [name for name in names if name in written] or names


def is_one_pod(manifest: Json, kind: Kind) -> bool:
    """Whether the resource runs only one pod at a time, to one completion."""
    counts = {at(manifest, f"spec.{key}") for key in ("completions", "parallelism")}
    return kind.is_pod or (kind.is_job and counts <= {None, 1})


def is_expendable(pod: Json, kind: Kind) -> bool:
    """Whether the resource can succeed even though this pod was cut short."""
    return (
        pod["spec"].get("restartPolicy") == "Always"
        or kind.full_name == "RayJob.ray.io"
        or (at(pod, "metadata.labels") or {}).get("spark-role") == "executor"
    )


def is_suspended(found: Json) -> bool:
    """Whether the object is held back, in any of the ways that the known kinds have."""
    held = at(found, "spec.suspend") or at(found, "spec.runPolicy.suspend")
    return held is True or at(found, "spec.status") == "PipelineRunPending"


def reported_failure(found: Json, kind: Kind) -> tuple[str, str]:
    """The reason and the message that a failed object gives in its status."""
    status = found.get("status") or {}
    failed: Json = None
    if isinstance(status.get("conditions"), list):
        failed = condition(status, "Failed", "True") or condition(status, "Succeeded", "False")
    failed = failed or {}
    reason = str(failed.get("reason") or status.get("reason") or "")
    return reason, str(failed.get("message") or at(found, kind.message) or "")


def refusal_facts(event: Json) -> Facts:
    """Turn a controller's FailedCreate event into the facts of the refusal that it quotes.

    The event has no HTTP status, so one is inferred from its text. The rules for a refused create
    then apply as they do to a task's pod.
    """
    message = event.get("message", "")
    statuses = {"is invalid": 422, "is forbidden": 403, "denied the request": 400}
    status = next((code for text, code in statuses.items() if text in message), 500)
    # Kubernetes puts "(combined from similar events): " before an event that it has merged.
    return facts(
        "create", "FailedCreate", re.sub(r"^\(combined.*?\): ", "", message), http_status=status
    )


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

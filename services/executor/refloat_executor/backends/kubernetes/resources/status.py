"""What a resource's status says."""

import re
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.expressions import cel
from refloat.plan.manifests import at, pod_specs
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import Kind, read_from
from refloat.protocol.events import Facts
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN
from refloat_executor.backends.kubernetes.pods.status import condition
from refloat_executor.failures import Failed, facts

_DEFAULT_CONTAINER: Final = "kubectl.kubernetes.io/default-container"


def main_containers(pod: Json, manifest: Json, kind: Kind) -> list[str]:
    """Those whose end is the pod's. The rest are sidecars, whether written or injected."""
    names = [each["name"] for each in pod["spec"]["containers"] if each["name"] != DRAIN]
    chosen = (
        kind.container,
        (at(pod, "metadata.annotations") or {}).get(_DEFAULT_CONTAINER),
        "main",
    )
    written = {
        c.get("name") for _, spec in pod_specs(manifest, kind) for c in spec.get("containers", ())
    }
    return (
        [str(name) for name in chosen if name in names][:1]
        or [n for n in names if n in written]
        or names
    )


def is_one_pod(manifest: Json, kind: Kind) -> bool:
    counts = {at(manifest, f"spec.{key}") for key in ("completions", "parallelism")}
    return kind.name == "Pod" or (kind.name == "Job" and counts <= {None, 1})


def is_expendable(pod: Json, kind: Kind) -> bool:
    """Whether its owner's success does not rest on how this pod exited."""
    return (
        pod["spec"].get("restartPolicy") == "Always"
        or kind.name == "RayJob"
        or (at(pod, "metadata.labels") or {}).get("spark-role") == "executor"
    )


def is_suspended(found: Json) -> bool:
    held = at(found, "spec.suspend") or at(found, "spec.runPolicy.suspend")
    return held is True or at(found, "spec.status") == "PipelineRunPending"


def own_failure(found: Json, kind: Kind) -> tuple[str, str]:
    """The reason and the message that a failed object gives."""
    status = found.get("status") or {}
    listed = isinstance(status.get("conditions"), list)
    failed = (
        listed and (condition(status, "Failed", "True") or condition(status, "Succeeded", "False"))
    ) or {}
    reason = str(failed.get("reason") or status.get("reason") or "")
    return reason, str(failed.get("message") or at(found, kind.message) or "")


def refusal_facts(event: Json) -> Facts:
    """A controller's FailedCreate, as the API server's reply that it quotes."""
    message = event.get("message", "")
    statuses = {"is invalid": 422, "is forbidden": 403, "denied the request": 400}
    status = next((code for text, code in statuses.items() if text in message), 500)
    return facts(
        "create", "FailedCreate", re.sub(r"^\(combined.*?\): ", "", message), http_status=status
    )


def read_outputs(resource: Resource, found: Json) -> dict[str, Json]:
    outputs = {}
    for name, source in resource.outputs.items():
        try:
            outputs[name] = read_from(source, found)
        except Invalid as error:
            reason = "OutputMissing" if isinstance(error, cel.Missing) else "InvalidInput"
            fix = error.fix or "Read a field that the resource has when it succeeds."
            raise Failed(
                facts("collect", reason, f"output {name}: {error.message}", fix=fix)
            ) from None
    return outputs

"""The manifest of a resource's attempt, and what the object's status says. No I/O."""

import copy
import re
from dataclasses import replace
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.config.operator_file import Config
from refloat.config.settings import Settings
from refloat.expressions import cel
from refloat.plan.manifests import at, mappings, pod_specs
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import Kind, read_from
from refloat.plan.terms import evaluate
from refloat.protocol.attempt_names import attempt_names, slug
from refloat.protocol.events import Facts
from refloat.protocol.internal import AttemptRequest
from refloat.protocol.node_ids import short_name
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN, add_metrics_helper
from refloat_executor.backends.kubernetes.pods.placement import place
from refloat_executor.backends.kubernetes.pods.status import condition
from refloat_executor.backends.kubernetes.resources import local_paths
from refloat_executor.failures import Failed, facts
from refloat_executor.metrics.meter import mount_point
from refloat_executor.render import map_artifacts

_DEFAULT_CONTAINER: Final = "kubectl.kubernetes.io/default-container"


def resource_manifest(request: AttemptRequest, config: Config) -> tuple[Json, Kind]:
    """What to create, and how to read it."""
    resource = request.body
    assert isinstance(resource, Resource)
    artifacts = {
        name: request.inputs[name] for name in resource.artifacts if name in request.inputs
    }
    inputs = request.inputs | map_artifacts(artifacts, lambda artifact: artifact["uri"])
    manifest = copy.deepcopy(evaluate(resource.manifest.term, {"inputs": inputs}))
    kind = config.kind_of(manifest)
    # The task's `failure` adds to the table's, so a failure that it forgot cannot hang the run.
    failure = f"({resource.failure}) || ({kind.failure})" if resource.failure else kind.failure
    kind = replace(kind, success=resource.success or kind.success, failure=failure)
    kind = replace(kind, container=resource.container or kind.container)
    if (
        request.collector and kind.lifetime == "run" and resource.success
    ):  # No trial outlives its search.
        kind = replace(kind, lifetime="attempt")
    metadata = manifest["metadata"] = manifest.get("metadata") or {}
    if not metadata.get("name"):
        stem = slug(str(metadata.pop("generateName", "")) or short_name(request.node_id), 14)
        name = f"{stem if stem[0].isalpha() else f'r{stem}'}-{attempt_names(request).suffix}"
        # What later steps use keeps its name, so that they are kept too when it is made again.
        metadata["name"] = f"{name}-{request.attempt}" if kind.lifetime == "attempt" else name
    metadata["name"] = str(metadata["name"])
    for _, spec in pod_specs(manifest, kind):
        place(spec, request.placement, config.spot)
        if kind.name in ("Pod", "Job"):
            spec.setdefault("restartPolicy", "Never")
    job = manifest.get("spec") if kind.name == "Job" else None
    if isinstance(job, dict) and "backoffLimitPerIndex" not in job:
        job.setdefault("backoffLimit", 0)  # Only one layer is to retry, and a Job would six times.
    return manifest, kind


def check_artifacts(request: AttemptRequest, manifest: Json) -> None:
    """Raises Failed if the resource is given a URI that its pods cannot read."""
    assert isinstance(request.body, Resource)
    uris: list[str] = []
    given = [request.inputs.get(name) for name in request.body.artifacts]
    map_artifacts(given, lambda artifact: uris.append(artifact["uri"] or ""))
    for uri in uris:
        if local_paths.is_out_of_reach(uri, manifest):
            message = f"{local_paths.MESSAGE}: {uri}"
            raise Failed(facts("prepare", "InvalidSpec", message, fix=local_paths.FIX))


def with_metrics_helpers(
    manifest: Json, kind: Kind, request: AttemptRequest, settings: Settings
) -> None:
    """Which pods are primary may show only once an operator has labelled them, so all get one."""
    if mount_point(request.collector) is None:
        return
    shaped = [spec for _, spec in mappings(manifest) if isinstance(spec.get("containers"), list)]
    for spec in shaped:
        named = [each for each in spec["containers"] if each.get("name") == kind.container]
        for container in named if kind.container else spec["containers"][:1]:
            add_metrics_helper(spec, container, request, settings)
    if not any(each.get("name") == DRAIN for spec in shaped for each in spec["containers"]):
        message = f"a {kind.name} has no pod template through which a metrics file could be read"
        raise Failed(facts("prepare", "InvalidSpec", message, fix="Print the metrics instead."))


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
    said = (
        listed and (condition(status, "Failed", "True") or condition(status, "Succeeded", "False"))
    ) or {}
    reason = str(said.get("reason") or status.get("reason") or "")
    return reason, str(said.get("message") or at(found, kind.message) or "")


def refusal_in(event: Json) -> Facts:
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

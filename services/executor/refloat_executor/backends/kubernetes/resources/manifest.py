"""The manifest of a resource's attempt, and what the object's status says. No I/O."""

import copy
from dataclasses import replace

from refloat.common.model import Json
from refloat.config.operator_file import Config
from refloat.config.settings import Settings
from refloat.plan.manifests import mappings, pod_specs
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import Kind
from refloat.plan.terms import evaluate
from refloat.protocol.attempt_names import attempt_names, slug
from refloat.protocol.internal import AttemptRequest
from refloat.protocol.node_ids import short_name
from refloat_executor.backends.kubernetes.pods.manifest import (
    DRAIN,
    add_metrics_helper,
    apply_placement,
)
from refloat_executor.failures import Failed, facts
from refloat_executor.metrics.meter import mount_point
from refloat_executor.render import map_artifacts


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
        apply_placement(spec, request.placement, config.spot)
        if kind.name in ("Pod", "Job"):
            spec.setdefault("restartPolicy", "Never")
    job = manifest.get("spec") if kind.name == "Job" else None
    if isinstance(job, dict) and "backoffLimitPerIndex" not in job:
        job.setdefault("backoffLimit", 0)  # Only one layer is to retry, and a Job would six times.
    return manifest, kind


def add_metrics_helpers(
    manifest: Json, kind: Kind, request: AttemptRequest, settings: Settings
) -> None:
    """Which pods are primary may show only once an operator has labelled them, so all get one."""
    if mount_point(request.collector) is None:
        return
    specs = [spec for _, spec in mappings(manifest) if isinstance(spec.get("containers"), list)]
    for spec in specs:
        named = [each for each in spec["containers"] if each.get("name") == kind.container]
        for container in named if kind.container else spec["containers"][:1]:
            add_metrics_helper(spec, container, request, settings)
    if not any(each.get("name") == DRAIN for spec in specs for each in spec["containers"]):
        message = f"a {kind.name} has no pod template through which a metrics file could be read"
        raise Failed(facts("prepare", "InvalidSpec", message, fix="Print the metrics instead."))

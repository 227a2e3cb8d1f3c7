"""Builds the manifest of a resource's attempt. It does no I/O.

The user's manifest is evaluated with the node's inputs, and then completed with a name, the
attempt's placement, and defaults that leave retrying to Refloat.
"""

import copy
from dataclasses import replace

from refloat.common.model import Json
from refloat.config.operator_file import OperatorConfig
from refloat.config.settings import Settings
from refloat.plan.manifests import mappings, pod_specs, select
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import Kind
from refloat.plan.terms import evaluate
from refloat.protocol.attempt_names import attempt_names, slug
from refloat.protocol.internal import AttemptRequest
from refloat.protocol.node_ids import short_name
from refloat_executor.backends.kubernetes.pods.defaults import (
    apply_pod_defaults,
    protect_from_autoscalers,
)
from refloat_executor.backends.kubernetes.pods.manifest import (
    DRAIN,
    add_metrics_helper,
)
from refloat_executor.backends.kubernetes.pods.placement import choose_hosts
from refloat_executor.backends.kubernetes.resources import sizes
from refloat_executor.failures import Failed, facts
from refloat_executor.metrics.meter import mount_point
from refloat_executor.render import manifest_inputs


def resource_manifest(request: AttemptRequest, config: OperatorConfig) -> tuple[Json, Kind]:
    """Return the manifest, and its kind's row with the node's own conditions applied."""
    resource = request.body
    assert isinstance(resource, Resource)
    inputs = manifest_inputs(request)
    manifest = copy.deepcopy(evaluate(resource.manifest.term, {"inputs": inputs}))
    kind = config.kind_of(manifest)
    for path in kind.templates:
        for _, template in select(manifest, path):
            apply_pod_defaults(template, resource.pod_defaults)
    if not request.placement.spot:
        protect_from_autoscalers(manifest, kind)
    # The node's `failure` adds to the kind's and does not replace it, so that a failure which the
    # user forgot cannot hang the run.
    failure = f"({resource.failure}) || ({kind.failure})" if resource.failure else kind.failure
    kind = replace(kind, success=resource.success or kind.success, failure=failure)
    kind = replace(kind, container=resource.container or kind.container)
    # A resource that is measured and waited for is a trial, which must not outlive its search.
    if request.collector and kind.lifetime == "run" and resource.success:
        kind = replace(kind, lifetime="attempt")
    metadata = manifest["metadata"] = manifest.get("metadata") or {}
    if not metadata.get("name"):
        # The name is kept short, because operators build longer names on it.
        stem = slug(str(metadata.pop("generateName", "")) or short_name(request.node_id), 14)
        if not stem[0].isalpha():  # A Service's name, for one, must start with a letter.
            stem = f"r{stem}"
        name = f"{stem}-{attempt_names(request).suffix}"
        # An object that later nodes use has the same name in every attempt. Their inputs then stay
        # the same when it is created again, so a resume can keep their results.
        metadata["name"] = f"{name}-{request.attempt}" if kind.lifetime == "attempt" else name
    metadata["name"] = str(metadata["name"])
    sizes.apply(manifest, kind, request.placement.sizes)
    _follow_name(manifest, kind)
    for _, spec in pod_specs(manifest, kind):
        choose_hosts(spec, request.placement, config.spot)
        if kind.is_pod or kind.is_job:
            spec.setdefault("restartPolicy", "Never")
    job = manifest.get("spec") if kind.is_job else None
    if isinstance(job, dict) and "backoffLimitPerIndex" not in job:
        # Refloat does the retrying. By default a Job would retry six times within each attempt.
        job.setdefault("backoffLimit", 0)
    return manifest, kind


def _follow_name(manifest: Json, kind: Kind) -> None:
    """Point a DaskJob's Service at its own scheduler, which is labelled with the job's name."""
    if kind.full_name == "DaskJob.kubernetes.dask.org":
        for _, selector in select(manifest, "spec.cluster.spec.scheduler.service.selector"):
            selector["dask.org/cluster-name"] = manifest["metadata"]["name"]


def add_metrics_helpers(
    manifest: Json, kind: Kind, request: AttemptRequest, settings: Settings
) -> None:
    """If metrics are read from a file, add a drain helper to every pod template in the manifest.

    Every template gets one, because which pods report the metrics may show only once the operator
    has labelled them. Raises Failed if there is no template to add one to.
    """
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

"""Completes a pod or a pod template with what its author has left out. It does no I/O.

That is the operator's defaults, and the annotations that keep an autoscaler from moving the work.
"""

import copy
from typing import Final

from refloat.common.model import Json
from refloat.common.quantities import parse_quantity
from refloat.plan.manifests import at, containers_of, merge, select
from refloat.plan.resource_kinds import Kind

DO_NOT_DISRUPT: Final = {"karpenter.sh/do-not-disrupt": "true"}
"""A bare pod needs no more, because the cluster autoscaler never moves a pod without a controller.
"""
_NOT_SAFE_TO_EVICT: Final = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
_GKE_SPOT: Final = "cloud.google.com/gke-spot"
_POD_METADATA: Final = {
    "Workflow.argoproj.io": ("spec.podMetadata",),
    "PipelineRun.tekton.dev": ("metadata",),
    "SparkApplication.sparkoperator.k8s.io": ("spec.driver", "spec.executor"),
    "DaskJob.kubernetes.dask.org": ("metadata",),
}
"""For the kinds that do not take them from a template, where their pods' `annotations` go."""
_WHOLE_ITEMS: Final = {"env": "name", "volumes": "name", "volumeMounts": "mountPath"}
"""The lists whose items must not be merged field by field, since a value has only one source."""


class DefaultVariable(dict[str, Json]):
    """An `env` entry from the defaults, in a container whose own `envFrom` may set that name."""


def apply_pod_defaults(pod: Json, defaults: Json) -> None:
    """Change a pod or a template in place. Each of its containers gets the defaults of `main`."""
    if not (defaults and pod.get("spec")):
        return
    spec = pod["spec"]
    [main] = defaults["spec"]["containers"]
    for _, container in containers_of(spec):
        _fill_in(container, _container_defaults(main, container, spec))
    _fill_in(spec, {key: each for key, each in defaults["spec"].items() if key != "containers"})
    if defaults["metadata"]:
        pod["metadata"] = merge(copy.deepcopy(defaults["metadata"]), pod.get("metadata") or {})


def protect_from_autoscalers(manifest: Json, kind: Kind) -> None:
    """Annotate the pods of a built-in workload. Another kind's schema may have no place for it."""
    if not kind.builtin:
        return
    annotations = dict(DO_NOT_DISRUPT)
    # GKE Autopilot adds no spot host for a pod that is not safe to evict, so it would never start.
    if not kind.is_pod and _GKE_SPOT not in str(manifest):
        annotations |= _NOT_SAFE_TO_EVICT
    in_templates = [f"{template}.metadata".lstrip(".") for template in kind.templates]
    for path in _POD_METADATA.get(kind.full_name, in_templates):
        parent, _, key = path.rpartition(".")
        for _, owner in select(manifest, parent):
            owner[key] = merge({"annotations": dict(annotations)}, owner.get(key) or {})


def _container_defaults(main: Json, container: Json, spec: Json) -> Json:
    """The defaults of `main`, without those that would undo what the pipeline says elsewhere."""
    defaults = {key: copy.deepcopy(each) for key, each in main.items() if key != "name"}
    for key in spec.get("securityContext") or ():
        defaults.get("securityContext", {}).pop(key, None)
    if container.get("envFrom") and "env" in defaults:
        defaults["env"] = [*map(DefaultVariable, defaults["env"])]
    # A limit without a request stands for both, and a limit below the request is not valid.
    for name in at(container, "resources.limits") or ():
        (at(defaults, "resources.requests") or {}).pop(name, None)
    limits = at(defaults, "resources.limits") or {}
    for name, request in (at(container, "resources.requests") or {}).items():
        if (parse_quantity(str(request)) or 0) > (parse_quantity(limits.get(name, "")) or 0):
            limits.pop(name, None)
    return defaults


def _fill_in(own: Json, defaults: Json) -> None:
    """Merge `defaults` into `own`, whose values win."""
    for key, default in copy.deepcopy(defaults).items():
        if name := _WHOLE_ITEMS.get(key):
            taken = [item.get(name) for item in own.get(key) or ()]
            default[:] = [item for item in default if item.get(name) not in taken]
        own[key] = merge(default, own[key], key) if key in own else default

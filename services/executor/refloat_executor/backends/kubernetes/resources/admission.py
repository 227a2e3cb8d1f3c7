"""Fits the pod templates of a resource to the rules of its namespace.

The API server admits a resource without checking whether it would admit the resource's pods. So
each template is tried as a pod of its own.
"""

from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import mappings, merge, pod_specs, select
from refloat.plan.resource_kinds import Kind
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.pods.admission import fit_to_namespace, hides_the_answer
from refloat_executor.backends.kubernetes.pods.manifest import DRAIN

_NATIVE_SIDECARS: Final = {
    "sidecar.istio.io/nativeSidecar": "true",
    "config.alpha.linkerd.io/proxy-enable-native-sidecar": "true",
}
"""Asks a mesh for a sidecar that ends with the work, so that the operator sees the pod end."""


async def fit_templates(cluster: Cluster, manifest: Json, kind: Kind) -> None:
    """Change the manifest in place. Raises ApiError if the answer is only to be had later.

    A template that stays refused is left for its operator, which may complete it, or else report
    the refusal. Dask's operator does neither, so for a DaskJob the refusal is raised.
    """
    specs = dict(pod_specs(manifest, kind))
    # In a kind whose templates are not known, only a metrics helper shows where a pod is.
    specs |= {field: spec for field, spec in mappings(manifest) if _has_helper(spec)}
    templates = {id(each.get("spec")): each for _, each in mappings(manifest)}
    for field, spec in specs.items():
        template = templates.get(id(spec), {})
        written = template.get("metadata") or {}
        metadata = {key: written.get(key) for key in ("labels", "annotations")}
        metadata |= {"generateName": "refloat-", "namespace": cluster.namespace_of(manifest)}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        before = repr(spec)
        try:
            admitted = await fit_to_namespace(cluster, pod, is_task=False)
        except ApiError as error:
            # A resource whose pods need no change can wait for a quota by itself.
            if error.is_temporary or (hides_the_answer(error) and repr(spec) != before):
                raise
            if kind.builtin == "DaskJob":
                raise ApiError(error.status, error.reason, f"{field}: {error.message}") from None
        else:
            own = [each.get("name") for each in spec["containers"]]
            if any(each["name"] not in own for each in admitted["containers"]):
                template["metadata"] = merge({"annotations": dict(_NATIVE_SIDECARS)}, written)


def _has_helper(spec: Json) -> bool:
    return any(each.get("name") == DRAIN for _, each in select(spec, "containers.*"))

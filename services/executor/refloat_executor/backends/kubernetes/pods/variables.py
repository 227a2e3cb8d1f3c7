"""Lets the variables that a pipeline takes from `envFrom` win over the operator's defaults.

Kubernetes prefers `env`, where the defaults are, so each that would hide a variable is removed.
"""

from refloat.common.model import Json
from refloat.plan.manifests import at, containers_of, select
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.pods.defaults import DefaultVariable


async def drop_overridden_defaults(cluster: Cluster, pod: Json) -> None:
    """Change the pod's containers in place. Raises ApiError if the server cannot answer for now."""
    for _, container in containers_of(pod["spec"]):
        env = container.get("env") or ()
        if defaults := {each["name"] for each in env if isinstance(each, DefaultVariable)}:
            names = set[str]()
            for _, source in select(container, "envFrom.*"):
                names |= await _names_from(cluster, pod, source)
            container["env"] = [each for each in env if each.get("name") not in defaults & names]


async def _names_from(cluster: Cluster, pod: Json, source: Json) -> set[str]:
    plural = "secrets" if source.get("secretRef") else "configmaps"
    name = at(source, "secretRef.name") or at(source, "configMapRef.name")
    try:
        found = await cluster.get(join_path(cluster.core_collection(plural, pod), str(name)))
    except ApiError as error:
        if error.is_temporary:
            raise
        return set()  # The executor may not read it, which `refloat doctor` reports.
    return {f"{source.get('prefix') or ''}{key}" for key in at(found, "data") or ()}

"""Answers what the compiler needs to know of the cluster."""

from refloat.config import ANY
from refloat.model import Json
from refloat_executor.kubernetes.api import ApiError
from refloat_executor.kubernetes.cluster import Cluster, below


async def look_up(cluster: Cluster, question: list[str]) -> Json:
    """Raises ApiError if the answer cannot be had at present."""
    match question:
        case ["serves", version, kind]:
            return any(row["kind"] == kind for row in await cluster.resources_in(version))
        case ["config-map", namespace, name]:
            allowed = cluster.config.current.allowed_namespaces
            for place in [
                *([namespace] if {ANY, namespace} & set(allowed) else []),
                cluster.api.namespace,
            ]:
                try:
                    if found := await cluster.get(
                        below("/api/v1/namespaces", place, "configmaps", name)
                    ):
                        return found.get("data") or {}
                except ApiError as error:
                    if error.may_pass:
                        raise
            return None
    return cluster.api.namespace

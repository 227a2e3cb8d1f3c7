"""Answers the compiler's questions about the cluster, since only executors have credentials."""

from refloat.common.model import Json
from refloat.config.operator_file import ANY
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path


async def look_up(cluster: Cluster, question: list[str]) -> Json:
    """Answer a question, or raise ApiError if the API server cannot at present.

    - `serves VERSION KIND` gives whether the cluster has that kind.
    - `config-map NAMESPACE NAME` gives the ConfigMap's data, or None if the ConfigMap is missing or
      may not be read.
    - Any other question gives the executor's namespace.
    """
    match question:
        case ["serves", version, kind]:
            return any(row["kind"] == kind for row in await cluster.resources_in(version))
        case ["config-map", namespace, name]:
            allowed = cluster.config.current.allowed_namespaces
            if namespace and not {ANY, namespace} & {cluster.api.namespace, *allowed}:
                return None
            path = join_path(
                "/api/v1/namespaces", namespace or cluster.api.namespace, "configmaps", name
            )
            try:
                found = await cluster.get(path)
            except ApiError as error:
                if error.is_temporary:
                    raise
                return None
            return (found.get("data") or {}) if found else None
    return cluster.api.namespace

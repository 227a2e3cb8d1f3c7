"""Reads objects of the cluster for others: for the compiler, and for a task's remote artifacts.

Only executors have credentials. Nothing is read in a namespace that runs may not use.
"""

import base64
from typing import Final

from refloat.common.model import Json
from refloat.config.operator_file import ANY
from refloat.plan.manifests import at
from refloat.plan.remotes import DEFAULT_REPOSITORY
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.failures import Failed, facts

_ARGO: Final = "/apis/argoproj.io/v1alpha1"
_FORBIDDEN: Final = "forbidden"


async def look_up(cluster: Cluster, question: list[str]) -> Json:
    """Answer a question, or raise ApiError if the API server cannot at present.

    - `serves VERSION KIND` gives whether the cluster has that kind.
    - `config-map NAMESPACE NAME` gives the ConfigMap's data, or None if the ConfigMap is missing or
      may not be read.
    - `default-repository NAMESPACE NAME` gives the key that such a ConfigMap marks as the default.
    - `WorkflowTemplate NAMESPACE NAME`, and the same for a `ClusterWorkflowTemplate`, gives its
      spec, or None if it is missing, or the text `forbidden`.
    - Any other question gives the executor's namespace.
    """
    match question:
        case ["serves", version, kind]:
            return any(row["kind"] == kind for row in await cluster.resources_in(version))
        case ["config-map", namespace, name]:
            found = await _read(cluster, "/api/v1", namespace, "configmaps", name)
            return (found.get("data") or {}) if isinstance(found, dict) else None
        case ["default-repository", namespace, name]:
            found = await _read(cluster, "/api/v1", namespace, "configmaps", name)
            return (at(found, "metadata.annotations") or {}).get(DEFAULT_REPOSITORY)
        case ["WorkflowTemplate" | "ClusterWorkflowTemplate" as kind, namespace, name]:
            where = namespace if kind == "WorkflowTemplate" else None
            found = await _read(cluster, _ARGO, where, f"{kind.lower()}s", name)
            return found.get("spec") if isinstance(found, dict) else found
    return cluster.api.namespace


async def read_secret(cluster: Cluster, namespace: str, name: str, key: str) -> str:
    """See `Backend.read_secret`."""
    found = await retry_api_call(lambda: _read(cluster, "/api/v1", namespace, "secrets", name))
    if (value := (at(found, "data") or {}).get(key)) is None:
        why = "the executor may not read it" if found == _FORBIDDEN else "it does not exist"
        fix = (
            f"Create it in the namespace {namespace or cluster.api.namespace}, then retry the run."
        )
        raise Failed(
            facts("prepare", "SecretNotFound", f"secret {name}, key {key}: {why}", fix=fix)
        )
    return base64.b64decode(value).decode(errors="replace")


async def _read(cluster: Cluster, api: str, namespace: str | None, plural: str, name: str) -> Json:
    """The object, None or `_FORBIDDEN`. A namespace of None is for a kind that has none."""
    allowed = {cluster.api.namespace, *cluster.config.current.allowed_namespaces}
    if namespace and not {ANY, namespace} & allowed:
        return _FORBIDDEN
    where = () if namespace is None else ("namespaces", namespace or cluster.api.namespace)
    try:
        return await cluster.get(join_path(api, *where, plural, name))
    except ApiError as error:
        if error.is_temporary:
            raise
        return _FORBIDDEN

"""Checks, for `refloat doctor`, that RBAC allows the executor what it will need to do.

Each permission is one SelfSubjectAccessReview, as with `kubectl auth can-i`.
"""

import asyncio
from typing import Final

from refloat.bus.discovery import Finding
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster

_REVIEWS: Final = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_VERBS_FOR_EACH_KIND: Final = ("create", "get", "list", "watch", "delete")
_OTHER_PERMISSIONS: Final = (
    ("patch", "", "pods"),
    ("get", "", "pods/log"),
    ("get", "", "pods/exec"),
    ("create", "", "pods/exec"),
    ("list", "", "events"),
    ("watch", "", "events"),
    ("get", "", "secrets"),
    ("get", "", "configmaps"),
)
"""Each is a verb, an API group and a resource."""


async def check_permissions(cluster: Cluster) -> Finding:
    namespace = cluster.api.namespace

    async def is_allowed(verb: str, group: str, name: str) -> bool:
        resource, _, subresource = name.partition("/")
        attributes = {
            "namespace": namespace,
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": subresource,
        }
        review = await cluster.api.call(
            "POST", _REVIEWS, (), {"spec": {"resourceAttributes": attributes}}
        )
        return bool(review["status"]["allowed"])

    try:
        kinds = {
            (version.rpartition("/")[0], row["name"])
            async for version, row in cluster.usable_resources()
        }
        needs = [(verb, *kind) for kind in sorted(kinds) for verb in _VERBS_FOR_EACH_KIND]
        needs += [need for need in _OTHER_PERMISSIONS if need not in needs]
        answers = await asyncio.gather(*(is_allowed(*need) for need in needs))
    except ApiError as error:
        return Finding(
            part="cluster", ok=False, message=error.message, fix="Check the executor's kubeconfig."
        )
    denied: dict[str, list[str]] = {}
    for (verb, _, name), allowed in zip(needs, answers, strict=True):
        if not allowed:
            denied.setdefault(name, []).append(verb)
    if not denied:
        return Finding(
            part="cluster", ok=True, message=f"it may run {len(kinds)} kinds in {namespace}"
        )
    listed = "; ".join(f"{', '.join(verbs)} {name}" for name, verbs in denied.items())
    fix = "Add these to the executor's Role, or narrow allow.kinds."
    return Finding(
        part="cluster", ok=False, message=f"in {namespace} it may not: {listed}", fix=fix
    )

"""Checks, for `refloat doctor`, that RBAC allows the executor what it will need to do.

Each permission is one SelfSubjectAccessReview, as with `kubectl auth can-i`.
"""

import asyncio
from typing import Final

from refloat.bus.discovery import Finding
from refloat.plan.resource_kinds import WORKLOADS
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.pods import queue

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


async def _needs_to_read(cluster: Cluster, groups: set[str]) -> list[tuple[str, str, str]]:
    """The permissions for the owners of pods in the API groups that are in use, and for Kueue."""
    owners = {name for kind in WORKLOADS if kind.group in groups for name in kind.owns}
    needs = [("get", name.partition(".")[2], name.partition(".")[0]) for name in sorted(owners)]
    if await cluster.get(f"/apis/{queue.GROUP}"):
        needs += [(verb, queue.GROUP, "workloads") for verb in ("list", "watch")]
    return needs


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
        needs += await _needs_to_read(cluster, {group for group, _ in kinds})
        needs = list(dict.fromkeys([*needs, *_OTHER_PERMISSIONS]))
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

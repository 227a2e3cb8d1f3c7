"""Applies to a pod's spec what earlier attempts have taught."""

from refloat.common.model import Json
from refloat.plan.manifests import containers_of, merge
from refloat.protocol.internal import Placement


def place(spec: Json, placement: Placement, spot: Json) -> None:
    for _, container in containers_of(spec):
        if size := placement.sizes.get(container.get("name", "")):
            container["resources"] = merge(container.get("resources"), size.model_dump())
    if placement.spot and spot:
        tolerations = [*(spec.get("tolerations") or ()), *spot.get("tolerations", ())]
        spec.update(merge(spec, spot | {"tolerations": tolerations}))
    if placement.avoid_hosts:
        # Preferred and never required: the same node is better than none.
        others = [
            {"key": "metadata.name", "operator": "NotIn", "values": [host]}
            for host in placement.avoid_hosts
        ]
        field = "preferredDuringSchedulingIgnoredDuringExecution"
        own = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(field) or []
        terms = [*own, {"weight": 100, "preference": {"matchFields": others}}]
        spec["affinity"] = merge(spec.get("affinity"), {"nodeAffinity": {field: terms}})

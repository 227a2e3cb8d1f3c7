"""Changes a manifest by what earlier attempts have shown: how large to be, and where to run."""

from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at, merge
from refloat.protocol.events import Resources
from refloat.protocol.internal import Placement

_PREFERRED: Final = "preferredDuringSchedulingIgnoredDuringExecution"
_LONGEST_LABEL: Final = 63


def resize(container: Json, size: Resources | None, key: str = "resources") -> None:
    if size:
        container[key] = merge(container.get(key), size.model_dump())


def choose_hosts(spec: Json, placement: Placement, spot: Json) -> None:
    """Let a pod run on spot hosts if it may, and steer it away from hosts on which it failed."""
    if placement.spot and spot:
        tolerations = [*(spec.get("tolerations") or ()), *spot.get("tolerations", ())]
        spec.update(merge(spec, spot | {"tolerations": tolerations}))
    # A host is named by its label, because Karpenter before 1.5 ignores a pod with `matchFields`.
    if hosts := [host for host in placement.avoid_hosts if len(host) <= _LONGEST_LABEL]:
        others = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": hosts}
        # The affinity is only preferred, because the same host is better than none.
        term = {"weight": 100, "preference": {"matchExpressions": [others]}}
        own = at(spec, f"affinity.nodeAffinity.{_PREFERRED}") or []
        spec["affinity"] = merge(spec.get("affinity"), {"nodeAffinity": {_PREFERRED: [*own, term]}})

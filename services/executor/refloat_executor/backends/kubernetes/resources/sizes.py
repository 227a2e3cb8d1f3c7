"""Traces a container of a resource's pod back to the manifest, so that a retry can resize it.

A container's name is not enough for that: a PyTorchJob's master and workers all call theirs
`pytorch`. So the template is told by the label that the kind's row names as `role`.
"""

import re
from collections.abc import Mapping
from typing import Final

from refloat.common.model import Json
from refloat.common.quantities import parse_quantity
from refloat.common.values import to_text
from refloat.plan.manifests import at, containers, mappings
from refloat.plan.resource_kinds import JOB_ROLE, Kind
from refloat.protocol.events import Facts, Resources
from refloat_executor.backends.kubernetes.pods.placement import resize
from refloat_executor.backends.kubernetes.resources import argo

_KEY_OF_ROLE: Final = {"headgroup": "headgroupspec", "job-runner": "job"}
"""Ray's and Dask's roles that differ from the key under which the manifest has their template."""


def field_of(found: Facts, pod: Json, resource: Json, manifest: Json, kind: Kind) -> str:
    """The field of the container that sizes the one in `found`, or "" if that is not certain."""
    if kind.builtin == "SparkApplication":  # Spark overwrites a template's sizes with its own.
        return ""
    labels = at(pod, "metadata.labels") or {}
    role = labels.get(kind.role) or labels.get(JOB_ROLE, "")  # MPIJob v2beta1 has only the latter.
    if kind.builtin == "Workflow":
        role = argo.template_of(resource, pod)
        if not role or argo.patches_resources(manifest, role):
            return ""
    candidates = {
        field: container
        for field, container in containers(manifest, kind)
        if _name_in_pod(field, container, kind) == found.container
        if not role or _is_in_role(field, role, manifest)
    }
    if len(candidates) != 1:
        return ""
    [(field, container)] = candidates.items()
    # If the pod has other limits than the manifest states, something else has the last word.
    stated = at(container, f"{_size_key(manifest, kind)}.limits") or {}
    had = (found.resources or Resources()).limits
    names = stated.keys() & {"memory", "ephemeral-storage"}
    agree = (parse_quantity(to_text(stated[n])) == parse_quantity(had.get(n, "")) for n in names)
    return field if all(agree) else ""


def apply(manifest: Json, kind: Kind, sizes: Mapping[str, Resources]) -> None:
    """Resize the manifest's containers in place. The keys of `sizes` come from `field_of`."""
    for field, container in list(containers(manifest, kind)) if sizes else ():
        resize(container, sizes.get(field), _size_key(manifest, kind))


def _size_key(manifest: Json, kind: Kind) -> str:
    if kind.builtin == "TrainJob":
        return "resourcesPerNode"
    return "computeResources" if manifest["apiVersion"] == "tekton.dev/v1" else "resources"


def _name_in_pod(field: str, container: Json, kind: Kind) -> str:
    if kind.builtin == "Workflow" and field.endswith((".container", ".script")):
        return "main"
    if kind.builtin == "TrainJob":
        return "node"
    return ("step-" if kind.builtin == "PipelineRun" else "") + str(container.get("name"))


def _is_in_role(field: str, role: str, manifest: Json) -> bool:
    """Whether `role` is a key on the way to the field, or the name of a list's item on that way."""
    names = [
        mapping.get("groupName") or mapping.get("name")
        for outer, mapping in mappings(manifest)
        if outer.endswith("]") and field.startswith(f"{outer}.")
    ]
    if names:
        return role in names
    return _KEY_OF_ROLE.get(role, role).lower() in re.split(r"[.\[]", field.lower())

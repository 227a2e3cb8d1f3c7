"""Checks the structure of those parts of a manifest that Refloat itself reads or changes.

Later code can then rely on, say, `containers` being a list of mappings. The rest of a manifest is
left for the Kubernetes API server to check.

A shape is written as an example of the value. `""` stands for any text, `{}` for any mapping and
`[]` for any list. A mapping with keys gives the shape of those keys, and `[shape]` that of each
item.
"""

from collections.abc import Iterator
from typing import Final, TypeAlias

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.plan.manifests import select, subfield
from refloat.plan.resource_kinds import Kind

Faults: TypeAlias = Iterator[tuple[str, Invalid]]
"""Mistakes in a manifest, each as the name of its field and the error."""

_METADATA: Final = {"labels": {}, "annotations": {}, "name": "", "namespace": ""}
_CONTAINER: Final = {
    "name": "",
    "resources": {"requests": {}, "limits": {}},
    "securityContext": {},
    "env": [{}],
    "volumeMounts": [{}],
    "command": [],
    "args": [],
}
_AFFINITY: Final[Json] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]}}
_POD_SPEC: Final = {
    "containers": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "volumes": [{"persistentVolumeClaim": {"claimName": ""}}],
    "tolerations": [{}],
    "nodeSelector": {},
    "securityContext": {},
    "affinity": _AFFINITY,
}
_DESCRIPTION_AND_FIX: Final[dict[type, tuple[str, str]]] = {
    dict: ("a mapping", "Write `name: value` pairs."),
    list: ("a list", "Begin each item with a dash."),
    str: ("text", "Put it in quotes."),
}


def check_manifest(manifest: Json, kind: Kind) -> Faults:
    """Check a manifest's metadata, and each pod template that its kind has."""
    yield from _check(manifest, {"metadata": _METADATA, "spec": {}}, "")
    for path in kind.templates:
        for field, template in select(manifest, path):
            yield from _check(template, {"metadata": _METADATA, "spec": _POD_SPEC}, field)


def check_pod_patch(patch: Json) -> Faults:
    """Check the top level of a task's `pod`, before `manifests.as_pod` is applied to it."""
    yield from _check(patch, {"metadata": {}, "spec": {}}, "")
    for field, spec in (*select(patch, ""), *select(patch, "spec")):
        for key in ("containers", "volumes"):
            if spec.get(key, ()) is None:
                yield (
                    subfield(field, key),
                    Invalid(f"this would remove the pod's {key}", "Leave it out."),
                )


def _check(value: Json, shape: Json, field: str) -> Faults:
    # A field may be left out or null, but an item of a list may not.
    if value is None and not field.endswith("]"):
        return
    if type(value) is not type(shape):
        wanted, fix = _DESCRIPTION_AND_FIX[type(shape)]
        found = (
            _DESCRIPTION_AND_FIX[type(value)][0] if isinstance(value, dict | list) else quote(value)
        )
        yield field, Invalid(f"expected {wanted}, found {found}", fix)
    elif isinstance(shape, dict):
        for key in shape:
            yield from _check(value.get(key), shape[key], subfield(field, key))
    elif shape:
        for index, item in enumerate(value):
            yield from _check(item, shape[0], subfield(field, index))

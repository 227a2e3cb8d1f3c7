"""Finds the pods and containers inside a Kubernetes manifest of any kind, and merges patches.

Two notations name a place in a manifest. A *path* says what to look for, as in `spec.containers.*`.
A *field* says where something was found, as in `spec.containers[0]`, and is what a problem shows.

The functions that search return the manifest's own mappings, so a caller can change them in place.
"""

from collections.abc import Iterator
from typing import Final, TypeAlias

from refloat.common.model import Json
from refloat.plan.resource_kinds import Kind

Found: TypeAlias = Iterator[tuple[str, dict[str, Json]]]
"""Mappings inside a manifest, each as its field and the mapping itself."""

_MERGE_KEYS: Final = {
    **dict.fromkeys(("containers", "initContainers", "volumes", "env"), "name"),
    **dict.fromkeys(("imagePullSecrets", "resourceClaims", "claims", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
"""The lists of a pod that a strategic merge combines, each with the key that pairs their items."""


def at(value: Json, path: str) -> Json:
    """Return the value at a dotted path, or None if there is none."""
    for key in filter(None, path.split(".")):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def version_of(found: Json) -> int:
    return int(found["metadata"]["resourceVersion"])


def subfield(field: str, key: str | int) -> str:
    """Return the field of a key or an index inside `field`, such as `spec.env` or `env[0]`."""
    return f"{field}[{key}]" if isinstance(key, int) else f"{field}.{key}".lstrip(".")


def select(value: Json, path: str, field: str = "") -> Found:
    """Yield the mappings at a dotted path, in which `*` matches every item of a list or a map.

    `field` is the field of `value` itself, with which the yielded fields begin.
    """
    if not path:
        if isinstance(value, dict):
            yield field, value
        return
    segment, _, rest = path.partition(".")
    for key, item in _children(value):
        if segment in ("*", key):
            yield from select(item, rest, subfield(field, key))


def mappings(value: Json, field: str = "") -> Found:
    """Yield every mapping in `value`, each before the mappings inside it."""
    if isinstance(value, dict):
        yield field, value
    for key, item in _children(value):
        yield from mappings(item, subfield(field, key))


def field_names(value: Json, field: str = "") -> list[str]:
    """Return the name of `value` and of every field inside it."""
    inside = (field_names(item, subfield(field, key)) for key, item in _children(value))
    return [field, *(name for names in inside for name in names)]


def pod_specs(manifest: Json, kind: Kind) -> Found:
    """Yield the `spec` of each pod template that `kind.templates` names."""
    for template in kind.templates:
        yield from select(manifest, subfield(template, "spec"))


def containers_of(spec: Json, field: str = "") -> Found:
    """Yield the init containers and the containers of one pod's spec."""
    for group in ("initContainers", "containers"):
        if isinstance(spec.get(group), list):
            yield from select(spec, f"{group}.*", field)


def containers(manifest: Json, kind: Kind) -> Found:
    """Yield every container of a manifest.

    These are the containers that `kind` points to, and those of any mapping that looks like a pod's
    spec because it has a container with an `image`. The latter makes this work for unknown kinds
    too.
    """
    found = dict(each for path in kind.containers for each in select(manifest, path))
    specs = dict(pod_specs(manifest, kind))
    for field, mapping in mappings(manifest):
        inside = dict(containers_of(mapping, field))
        if field in specs or any("image" in container for container in inside.values()):
            found |= inside
    yield from found.items()


def merge(base: Json, patch: Json, key: str = "") -> Json:
    """Apply a strategic merge patch, and return the result. `key` is the name that `base` is under.

    Mappings are merged key by key, and null removes a key. The lists in `_MERGE_KEYS` are merged
    item by item. Any other value of the patch replaces that of the base.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {name: merge(base.get(name), item, name) for name, item in patch.items()}
        return {name: item for name, item in merged.items() if item is not None}
    if key not in _MERGE_KEYS or not isinstance(base, list) or not isinstance(patch, list):
        return patch
    items = list(base)
    merge_key = _MERGE_KEYS[key]
    for item in patch:
        names = [at(each, merge_key) for each in items]
        if at(item, merge_key) is not None and item[merge_key] in names:
            index = names.index(item[merge_key])
            items[index] = merge(items[index], item)
        else:
            items.append(item)
    return items


def as_pod(patch: Json) -> Json:
    """Normalise a task's `pod` to a patch with `metadata` and `spec`.

    Users may write the fields of `spec` directly at the top of `pod`.
    """
    spec = {key: value for key, value in patch.items() if key not in ("metadata", "spec")}
    return {"metadata": patch.get("metadata") or {}, "spec": spec | (patch.get("spec") or {})}


def _children(value: Json) -> list[tuple[str | int, Json]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []

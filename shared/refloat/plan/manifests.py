"""Finds the pods and containers inside any manifest, and merges patches into them."""

from collections.abc import Iterator
from typing import Final, TypeAlias

from refloat.common.model import Json
from refloat.plan.resource_kinds import Kind

Found: TypeAlias = Iterator[tuple[str, dict[str, Json]]]
"""Mappings, each with its field's name."""

_MERGE_KEYS: Final = {
    **dict.fromkeys(("containers", "initContainers", "volumes", "env"), "name"),
    **dict.fromkeys(("imagePullSecrets", "resourceClaims", "claims", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}


def at(value: Json, path: str) -> Json:
    """What is at a dotted path, or None."""
    for key in filter(None, path.split(".")):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def below(field: str, key: str | int) -> str:
    return f"{field}[{key}]" if isinstance(key, int) else f"{field}.{key}".lstrip(".")


def select(value: Json, path: str, field: str = "") -> Found:
    """The mappings at a dotted path, in which `*` is every item."""
    if not path:
        if isinstance(value, dict):
            yield field, value
        return
    segment, _, rest = path.partition(".")
    for key, item in _children(value):
        if segment in ("*", key):
            yield from select(item, rest, below(field, key))


def mappings(value: Json, field: str = "") -> Found:
    """Every mapping in `value`, each before those inside it."""
    if isinstance(value, dict):
        yield field, value
    for key, item in _children(value):
        yield from mappings(item, below(field, key))


def pod_specs(manifest: Json, kind: Kind) -> Found:
    """The specs of the templates that the table names."""
    for template in kind.templates:
        yield from select(manifest, below(template, "spec"))


def containers_of(spec: Json, field: str = "") -> Found:
    for group in ("initContainers", "containers"):
        if isinstance(spec.get(group), list):
            yield from select(spec, f"{group}.*", field)


def containers(manifest: Json, kind: Kind) -> Found:
    """Those that the table names, and those of anything that has the shape of a pod's spec."""
    found = dict(each for path in kind.containers for each in select(manifest, path))
    specs = dict(pod_specs(manifest, kind))
    for field, mapping in mappings(manifest):
        inside = dict(containers_of(mapping, field))
        if field in specs or any("image" in container for container in inside.values()):
            found |= inside
    yield from found.items()


def merge(base: Json, patch: Json, key: str = "") -> Json:
    """A strategic merge: null removes, the lists above merge by key, and other lists replace."""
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
    """A task's `pod` as a patch on a whole pod. The fields of `spec` may stand at its top."""
    spec = {key: value for key, value in patch.items() if key not in ("metadata", "spec")}
    return {"metadata": patch.get("metadata") or {}, "spec": spec | (patch.get("spec") or {})}


def _children(value: Json) -> list[tuple[str | int, Json]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []

"""Builds a step's pod patch from what the workflow and the template say about pods."""

from collections.abc import Sequence
from typing import Final

from refloat.documents.fields import Place
from refloat.plan.model import Manifest
from refloat.plan.terms import apply
from refloat_compiler.frontends.argo.container_set import VOLUME as SET_VOLUME
from refloat_compiler.frontends.argo.fields import POD
from refloat_compiler.frontends.argo.scope import NodeInputs
from refloat_compiler.frontends.argo.surroundings import Surroundings
from refloat_compiler.frontends.argo.templates import Template
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import (
    child,
    flag,
    items,
    make_place,
    overlay,
    parse_embedded,
    text,
)
from refloat_compiler.frontends.common.manifests import read_manifest

_ARGO_CONTAINERS: Final = ("wait", "init", "supervisor")


def claim_name(claim: Place) -> str:
    """The name of the claim that is made for an entry of `volumeClaimTemplates`."""
    return text(claim, "metadata", "name") + "-{{workflow.uid}}"


def in_namespace(spec: dict[str, Place]) -> dict[str, object]:
    """The metadata that puts an object in the workflow's namespace, if that names one."""
    return {"namespace": spec["namespace"]} if "namespace" in spec else {}


def read_pod(
    template: Template,
    main: dict[str, object],
    spec: dict[str, Place],
    node_inputs: NodeInputs,
    context: CompileContext,
    peers: Sequence[Place] = (),
) -> Manifest | None:
    """The pod patch, or None if there is nothing to patch.

    `main` holds the fields of the main container that a `Task` has no place for, and `peers` the
    other containers of a set. The template's
    settings take precedence over those of the workflow's `spec`, and `podSpecPatch` over both.
    """
    fields, place = template.fields, template.place
    pod: dict[str, object] = {key: each for key, each in (spec | fields).items() if key in POD}
    if "podPriorityClassName" in spec:
        pod.setdefault("priorityClassName", spec["podPriorityClassName"])
    if metadata := fields.get("metadata") or spec.get("podMetadata"):
        pod["metadata"] = overlay(metadata, spec.get("podMetadata"))
    if "namespace" in spec and context.capabilities.has_namespaces:
        own = make_place(place, in_namespace(spec))
        pod["metadata"] = overlay(own, make_place(place, pod.get("metadata", {})))
    mounts = own_mounts.items() if isinstance(own_mounts := main.get("volumeMounts"), Place) else []
    # A sidecar becomes an init container that keeps running, which Kubernetes stops after `main`.
    others = [_extra_container(each, mounts, {}) for each in items(fields.get("initContainers"))]
    others += [
        _extra_container(each, mounts, {"restartPolicy": "Always"})
        for each in items(fields.get("sidecars"))
    ]
    mounts += [mount for each in (*others, *peers) for mount in items(each, "volumeMounts")]
    lists = {
        "containers": [{"name": "main", **main}, *peers] if main else [],
        "initContainers": others,
        "volumes": _volumes(mounts, fields, spec, node_inputs.graph_scope.surroundings),
    }
    pod |= {key: listed for key, listed in lists.items() if listed}
    patches = [read_manifest(make_place(place, pod), node_inputs.body_scope.text_at)] if pod else []
    for written in filter(None, (spec.get("podSpecPatch"), fields.get("podSpecPatch"))):
        if patch := read_embedded(written, node_inputs):
            patches.append(
                read_manifest(
                    _without_argo_containers(patch, context), node_inputs.body_scope.typed_at
                )
            )
    for manifest in patches[1:]:
        patches[0].term = apply("merge", patches[0].term, manifest.term)
        patches[0].lines |= manifest.lines
    return patches[0] if patches else None


def read_embedded(place: Place, node_inputs: NodeInputs) -> Place | None:
    """Parse a field that holds YAML as text. If it is one placeholder, its value must be static."""
    source = (place.text() or "").strip()
    if source.startswith("{{") and source.count("{{") == 1 and source.endswith("}}"):
        known = node_inputs.graph_scope.read_static(place, str)
        return None if known is None else parse_embedded(place, known)
    return parse_embedded(place, place.text() or "")


def _extra_container(container: Place, mounts: list[Place], added: dict[str, object]) -> Place:
    """An init container or a sidecar, with the main container's mounts if it mirrors them."""
    fields: dict[str, object] = {
        k: v for k, v in container.entries().items() if k != "mirrorVolumeMounts"
    }
    if flag(container, "mirrorVolumeMounts"):
        fields["volumeMounts"] = [*items(container, "volumeMounts"), *mounts]
    return make_place(container, fields | added)


def _volumes(
    mounts: list[Place], fields: dict[str, Place], spec: dict[str, Place], around: Surroundings
) -> list[object]:
    """The volumes that the pod mounts, or all of them if a patch or a placeholder may mount any."""
    volumes: dict[str, object] = {}
    for claim in items(spec.get("volumeClaimTemplates")):
        name = text(claim, "metadata", "name")
        volumes[name] = {"name": name, "persistentVolumeClaim": {"claimName": claim_name(claim)}}
    volumes |= {
        text(each, "name"): each for owner in (spec, fields) for each in items(owner.get("volumes"))
    }
    wanted = {text(mount, "name"): mount for mount in mounts}
    if SET_VOLUME in wanted:
        volumes.setdefault(SET_VOLUME, {"name": SET_VOLUME, "emptyDir": {}})
    if around.is_library:  # The workflow that calls the template may bring the volume.
        wanted = {name: mount for name, mount in wanted.items() if name in volumes}
    if "podSpecPatch" in spec | fields or any("{{" in name for name in (*wanted, *volumes)):
        return list(volumes.values())
    for name in wanted.keys() - volumes.keys():
        wanted[name].problem(f"there is no volume {name!r}", "Add it to `volumes`.")
    return [volume for name, volume in volumes.items() if name in wanted]


def _without_argo_containers(patch: Place, context: CompileContext) -> Place:
    fields: dict[str, object] = dict(patch.entries())
    for key in ("containers", "initContainers"):
        listed = items(patch, key)
        kept = [each for each in listed if text(each, "name") not in _ARGO_CONTAINERS]
        if len(kept) < len(listed):
            context.note(
                child(patch, key) or patch, "a pod has none of Argo's own containers to patch"
            )
            fields[key] = kept
    return make_place(patch, fields)

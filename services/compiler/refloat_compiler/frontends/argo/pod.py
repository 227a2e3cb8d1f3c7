"""What a workflow and its template say of a step's pod, as a patch."""

from typing import Final

from refloat.documents.fields import Place
from refloat.plan.model import Manifest
from refloat.plan.terms import apply
from refloat_compiler.frontends.argo.fields import POD
from refloat_compiler.frontends.argo.scope import Leaf
from refloat_compiler.frontends.argo.templates import Template
from refloat_compiler.frontends.common.context import Submission
from refloat_compiler.frontends.common.fields import (
    built,
    child,
    embedded,
    flag,
    items,
    laid_over,
    text,
)
from refloat_compiler.frontends.common.manifests import read_manifest

_ARGOS_OWN: Final = ("wait", "init", "supervisor")


def claim_name(claim: Place) -> str:
    return text(claim, "metadata", "name") + "-{{workflow.uid}}"


def in_namespace(spec: dict[str, Place]) -> dict[str, object]:
    """The metadata that puts an object in the workflow's namespace, if that names one."""
    return {"namespace": spec["namespace"]} if "namespace" in spec else {}


def read_pod(
    template: Template,
    main: dict[str, object],
    spec: dict[str, Place],
    leaf: Leaf,
    submission: Submission,
) -> Manifest | None:
    """`main` is the part of the container that is not the task's own."""
    fields, place = template.fields, template.place
    pod: dict[str, object] = {key: each for key, each in (spec | fields).items() if key in POD}
    if "podPriorityClassName" in spec:
        pod.setdefault("priorityClassName", spec["podPriorityClassName"])
    if metadata := fields.get("metadata") or spec.get("podMetadata"):
        pod["metadata"] = laid_over(metadata, spec.get("podMetadata"))
    if "namespace" in spec and submission.capabilities.has_namespaces:
        own = built(place, in_namespace(spec))
        pod["metadata"] = laid_over(own, built(place, pod.get("metadata", {})))
    mounts = items(fields[template.body], "volumeMounts")
    # A sidecar is an init container that keeps running, and Kubernetes ends it after `main`.
    others = [_beside(each, mounts, {}) for each in items(fields.get("initContainers"))]
    others += [
        _beside(each, mounts, {"restartPolicy": "Always"}) for each in items(fields.get("sidecars"))
    ]
    mounts += [mount for each in others for mount in items(each, "volumeMounts")]
    lists = {
        "containers": [{"name": "main", **main}] if main else [],
        "initContainers": others,
        "volumes": _volumes(mounts, fields, spec),
    }
    pod |= {key: listed for key, listed in lists.items() if listed}
    patches = [read_manifest(built(place, pod), leaf.inside.template)] if pod else []
    for written in filter(None, (spec.get("podSpecPatch"), fields.get("podSpecPatch"))):
        if patch := read_embedded(written, leaf):
            patches.append(read_manifest(_without_argos_own(patch, submission), leaf.inside.typed))
    for manifest in patches[1:]:
        patches[0].term = apply("merge", patches[0].term, manifest.term)
        patches[0].lines |= manifest.lines
    return patches[0] if patches else None


def read_embedded(place: Place, leaf: Leaf) -> Place | None:
    source = (place.text() or "").strip()
    if source.startswith("{{") and source.count("{{") == 1 and source.endswith("}}"):
        known = leaf.outside.known(place, str)
        return None if known is None else embedded(place, known)
    return embedded(place, place.text() or "")


def _beside(container: Place, mounts: list[Place], added: dict[str, object]) -> Place:
    fields: dict[str, object] = {
        k: v for k, v in container.entries().items() if k != "mirrorVolumeMounts"
    }
    if flag(container, "mirrorVolumeMounts"):
        fields["volumeMounts"] = [*items(container, "volumeMounts"), *mounts]
    return built(container, fields | added)


def _volumes(mounts: list[Place], fields: dict[str, Place], spec: dict[str, Place]) -> list[object]:
    """Those that are mounted."""
    volumes: dict[str, object] = {}
    for claim in items(spec.get("volumeClaimTemplates")):
        name = text(claim, "metadata", "name")
        volumes[name] = {"name": name, "persistentVolumeClaim": {"claimName": claim_name(claim)}}
    volumes |= {
        text(each, "name"): each for owner in (spec, fields) for each in items(owner.get("volumes"))
    }
    wanted = {text(mount, "name"): mount for mount in mounts}
    if "podSpecPatch" in spec | fields or any("{{" in name for name in (*wanted, *volumes)):
        return list(volumes.values())
    for name in wanted.keys() - volumes.keys():
        wanted[name].problem(f"there is no volume {name!r}", "Add it to `volumes`.")
    return [volume for name, volume in volumes.items() if name in wanted]


def _without_argos_own(patch: Place, submission: Submission) -> Place:
    fields: dict[str, object] = dict(patch.entries())
    for key in ("containers", "initContainers"):
        listed = items(patch, key)
        kept = [each for each in listed if text(each, "name") not in _ARGOS_OWN]
        if len(kept) < len(listed):
            submission.note(
                child(patch, key) or patch, "a pod has none of Argo's own containers to patch"
            )
            fields[key] = kept
    return built(patch, fields)

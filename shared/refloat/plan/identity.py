"""Computes a node's identity: a digest of what the node computes.

A resume keeps a result, and the cache serves one, only if the identity is the same. It covers the
body's definition and the values of the inputs that the body reads. It leaves out where the node
runs, how much CPU and memory it has, and how often it is tried. So a user can give a task more
memory and resume without losing results.

An artifact's URI contains the digest of its content, so equal inputs mean equal data. What the plan
cannot know, such as the digest behind an image's tag, is not part of the identity. The executor
records that as a `Dependency` of the result.

Identities are stored in journals and compared later. A release that changes what goes into one
needs a new stored format, with a migration that computes the stored identities again. Fields at
their default values are not hashed, so adding a field with a default to `Task` or `Resource` is
safe.
"""

import copy
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.values import map_artifacts
from refloat.plan import manifests
from refloat.plan.codebase import FileIndex, strings_in
from refloat.plan.model import ARGUMENT, Runnable, Task
from refloat.plan.resource_kinds import WORKLOADS, Kind
from refloat.plan.search import PARENTS_CHECKPOINT
from refloat.plan.terms import evaluate, inputs_read

_NOT_IN_DEFINITION: Final = {
    "requests", "limits", "origins", "pod", "checkpoint_every", "manifest", "isolated",
    "own_paths", "outputs_after_failure", "pod_defaults", "workload", "media",
}  # fmt: skip
"""The fields of a body that are left out of its definition's digest.

`pod` and `manifest` still count. They are evaluated first, and hashed with the inputs once the
fields below are removed. So do `pod_defaults` and `workload`, in the definition and without the
same fields. The other fields here do not affect the result.
"""
_IGNORED_POD_FIELDS: Final = {
    "nodeSelector", "nodeName", "affinity", "tolerations", "topologySpreadConstraints",
    "priorityClassName", "schedulerName", "activeDeadlineSeconds", "imagePullSecrets",
    "terminationGracePeriodSeconds", "resourceClaims",
}  # fmt: skip
_IGNORED_CONTAINER_FIELDS: Final = {
    "resources",
    "resourcesPerNode",
    "computeResources",
    "imagePullPolicy",
}


class IdentityHasher:
    """Computes the identities of one body, each as `<definition's digest>-<inputs' digest>`.

    The definition is hashed only once, because a loop uses the same body with many different
    inputs.
    """

    def __init__(self, body: Runnable, codebase: FileIndex | None = None) -> None:
        definition = body.model_dump(
            mode="json", exclude={*_NOT_IN_DEFINITION, "artifacts"}, exclude_defaults=True
        )
        self._is_step, self._codebase = "step" in definition, codebase or FileIndex({})
        self._ignored = {ARGUMENT + name for name in definition.get("step", {}).get("ignored", ())}
        if self._is_step:
            del definition["step"]["codebase"]
            definition["imports"] = None
        if defaults := _patch_without_placement(copy.deepcopy(body.pod_defaults or {})):
            definition["pod_defaults"] = defaults
        if isinstance(body, Task) and body.workload:
            workload = copy.deepcopy(evaluate(body.workload.term, {}))
            definition["workload"] = _resource_without_placement(workload)
        self._definition_digest = digest(definition)
        self._is_task = isinstance(body, Task)
        self._artifacts = body.artifacts
        if isinstance(body, Task):
            terms = [
                body.image or "",
                body.script or "",
                *body.command,
                *body.args,
                *body.env.values(),
            ]
            terms += (secret.name for secret in body.secrets.values())
            terms += (body.success or "", *body.exports.values())
            self._inputs_read = inputs_read(terms) | body.mounts.keys()
            self._inputs_read |= {PARENTS_CHECKPOINT} if body.hands_on else set()
            self._manifest = body.pod
        else:
            self._inputs_read = set()  # The evaluated manifest holds their values.
            self._manifest = body.manifest

    def identify(self, inputs: Mapping[str, Json]) -> str:
        """Return the identity of the body with these inputs."""
        manifest = None
        if artifact_inputs := [name for name in self._artifacts if name in inputs]:
            inputs = {
                **inputs,
                **{n: map_artifacts(inputs[n], _without_source) for n in artifact_inputs},
            }
        if self._manifest:
            # A malformed manifest needs no exact identity. Its attempt fails, and reports why.
            with suppress(Invalid, AttributeError, TypeError):
                manifest = copy.deepcopy(evaluate(self._manifest.term, {"inputs": inputs}))
                if self._is_task:
                    manifest = _patch_without_placement(manifest)
                else:
                    manifest = _resource_without_placement(manifest)
        read: list[Json] = [{name: inputs.get(name) for name in self._inputs_read}, manifest]
        if self._is_step:
            arguments = {name: v for name, v in inputs.items() if name.startswith(ARGUMENT)}
            arguments = {name: v for name, v in arguments.items() if name not in self._ignored}
            named = self._codebase.named(strings_in(arguments))
            # The arguments are hashed as text, because a function can see the order of a dict.
            read += (
                json.dumps(arguments),
                {name: self._codebase.files[name].digest for name in named},
            )
        return f"{self._definition_digest}-{digest(read)}"

    def is_definition_of(self, identity: str) -> bool:
        """Whether `identity` comes from the same definition, whatever its inputs were."""
        return identity.startswith(self._definition_digest)


def digest(value: Json) -> str:
    """Return a 128-bit hash of a JSON value, in hex. The order of a map's keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _without_source(artifact: Json) -> Json:
    """Drop where a parameter's data came from, which does not matter once it is in the store."""
    return {key: value for key, value in artifact.items() if key != "source"}


def _resource_without_placement(manifest: Json) -> Json:
    """Remove the fields for placement and size from a resource's manifest, in place.

    A field is removed only where its meaning is certain: in the `spec` of a built-in workload, or
    in something shaped like a pod's spec. Elsewhere a name such as `affinity` may mean anything.
    """
    group = str(manifest.get("apiVersion")).rpartition("/")[0]
    kinds = (row for row in WORKLOADS if (row.group, row.name) == (group, manifest.get("kind")))
    if (kind := next(kinds, None)) and isinstance(manifest.get("spec"), dict):
        _drop(manifest["spec"], {*_IGNORED_POD_FIELDS, "backoffLimit"})
    for _, container in list(manifests.containers(manifest, kind or Kind(group, ""))):
        _drop(container, _IGNORED_CONTAINER_FIELDS)
    for _, spec in list(manifests.mappings(manifest)):
        if any("image" in container for _, container in manifests.containers_of(spec)):
            _drop(spec, _IGNORED_POD_FIELDS)
    return manifest


def _patch_without_placement(patch: Json) -> Json:
    """Return a task's `pod` without placement and size, or None if nothing else is in it."""
    pod = manifests.as_pod(patch)
    # The namespace counts, because another namespace has other secrets and volumes.
    spec = pod["spec"] | {"namespace": pod["metadata"].get("namespace")}
    _drop(spec, _IGNORED_POD_FIELDS)
    for _, container in manifests.containers_of(spec):
        _drop(container, _IGNORED_CONTAINER_FIELDS)
    return _without_empties(spec)


def _drop(mapping: dict[str, Json], keys: set[str]) -> None:
    for key in keys & mapping.keys():
        del mapping[key]


def _without_empties(value: Json) -> Json:
    """Remove what has become empty, so that a patch with only placement equals no patch at all.

    An entry that has only the name `main` counts as empty, since it changes nothing in that
    container.
    """
    if isinstance(value, dict):
        kept = {key: _without_empties(item) for key, item in value.items()}
        kept = {key: item for key, item in kept.items() if item is not None}
        return None if kept in ({}, {"name": "main"}) else kept
    if isinstance(value, list):
        return [item for item in map(_without_empties, value) if item is not None] or None
    return value

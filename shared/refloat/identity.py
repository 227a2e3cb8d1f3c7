"""What a step computes, as a digest: not where it runs, how large, or how often it is tried.

Digests are journalled and compared later, so what goes into one must not change between releases.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from refloat import manifests
from refloat.model import Json
from refloat.plan import Runnable, Task
from refloat.problems import Invalid
from refloat.terms import evaluate, inputs_read

_INCIDENTAL: Final = {
    "requests", "limits", "origins", "pod", "checkpoint_every", "manifest", "isolated",
    "own_paths", "outputs_after_failure",
}  # fmt: skip
_PLACEMENT: Final = {
    "nodeSelector", "nodeName", "affinity", "tolerations", "topologySpreadConstraints",
    "priorityClassName", "schedulerName", "activeDeadlineSeconds", "backoffLimit",
    "imagePullPolicy", "imagePullSecrets", "terminationGracePeriodSeconds", "resourceClaims",
    "requests", "limits", "claims",
}  # fmt: skip


class Identifier:
    """Made once for a body, since a loop uses the same one many times."""

    def __init__(self, body: Runnable) -> None:
        self._fixed = digest(
            body.model_dump(mode="json", exclude={*_INCIDENTAL, "artifacts"}, exclude_defaults=True)
        )
        self._is_task = isinstance(body, Task)
        if isinstance(body, Task):
            terms = [
                body.image or "",
                body.script or "",
                *body.command,
                *body.args,
                *body.env.values(),
            ]
            terms += (secret.name for secret in body.secrets.values())
            self._read, self._manifest = inputs_read(terms) | body.mounts.keys(), body.pod
        else:
            self._read, self._manifest = set(), body.manifest

    def identify(self, inputs: Mapping[str, Json]) -> str:
        manifest = None
        if self._manifest:
            # The attempt will fail on it, and say why.
            with suppress(Invalid, AttributeError, TypeError):
                manifest = evaluate(self._manifest.term, {"inputs": inputs})
                manifest = _essence(
                    manifests.as_pod(manifest)["spec"] if self._is_task else manifest
                )
        values = digest([{name: inputs.get(name) for name in self._read}, manifest])
        return f"{self._fixed}-{values}"

    def is_definition_of(self, identity: str) -> bool:
        return identity.startswith(self._fixed)


def digest(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _essence(value: Json) -> Json:
    """`value` without its placement. What is left empty by that is None."""
    if isinstance(value, dict):
        kept = {key: _essence(item) for key, item in value.items() if key not in _PLACEMENT}
        kept = {key: item for key, item in kept.items() if item is not None}
        return None if kept in ({}, {"name": "main"}) else kept
    if isinstance(value, list):
        return [item for item in map(_essence, value) if item is not None] or None
    return value

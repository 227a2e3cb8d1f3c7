"""The labels and annotations by which Refloat knows its own objects."""

from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import merge
from refloat.plan.model import Resource
from refloat.protocol.attempt_names import attempt_names
from refloat.protocol.internal import AttemptRequest

INSTALLATION: Final = "refloat/installation"
"""Several installations may share a namespace, and each must leave the others' objects alone."""
RUN_UID: Final = "refloat/run-uid"
RUN_ID: Final = "refloat/run-id"
NODE_ID: Final = "refloat/node-id"
ATTEMPT: Final = "refloat/attempt"
STAYS: Final = "refloat/stays"
NODE_DIGEST: Final = "refloat/step"
"""A label that the pods of all of a node's attempts share, by which one finds the earlier ones."""
PROBE_UNTIL: Final = "refloat/probe-until"
"""Marks a pod that only finds out an image's digest, with the time when it is given up."""


def with_marks(manifest: Json, request: AttemptRequest, installation: str) -> Json:
    labels = {INSTALLATION: installation, RUN_UID: request.run_uid}
    annotations = {
        RUN_ID: request.run_id,
        NODE_ID: request.node_id,
        ATTEMPT: attempt_names(request).key,
    }
    if not isinstance(request.body, Resource):
        labels[NODE_DIGEST] = attempt_names(request).suffix
    elif request.body.stays:
        annotations[STAYS] = "true"
    return manifest | {
        "metadata": merge(manifest["metadata"], {"labels": labels, "annotations": annotations})
    }


def read_mark(found: Json, name: str) -> str:
    metadata = found["metadata"]
    return str(((metadata.get("annotations") or {}) | (metadata.get("labels") or {})).get(name, ""))


def has_generated_name(found: Json) -> bool:
    """Whether its name holds its run's uid or its node's digest, as no user's would."""
    uid, _, digest = read_mark(found, ATTEMPT).partition(".")
    return any(part in found["metadata"]["name"] for part in (uid, digest[:10]))

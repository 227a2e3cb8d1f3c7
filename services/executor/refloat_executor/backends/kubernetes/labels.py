"""The labels and annotations by which Refloat recognises its own objects.

Both are called marks here. Labels are for selecting objects. Annotations are for values that a
label could not hold, such as a node's id.
"""

import copy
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
"""The key of the attempt that created the object, which is also the key of that attempt's claim."""
STAYS: Final = "refloat/stays"
"""Marks a resource that is to outlive its run. The sweeper leaves it alone."""
NODE_DIGEST: Final = "refloat/step"
"""A label that the pods of all attempts of a node share, so that an attempt finds earlier pods."""
WORKER: Final = "refloat/worker"
"""Marks a pod that runs many attempts of one run."""
PROBE_UNTIL: Final = "refloat/probe-until"
"""Marks a pod that only finds out an image's digest. The value is its deadline, in Unix time."""


def with_marks(manifest: Json, request: AttemptRequest, installation: str) -> Json:
    """Return a copy of `manifest` that is marked as this attempt's."""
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


def with_worker_marks(pod: Json, name: str, request: AttemptRequest, installation: str) -> Json:
    labels = {INSTALLATION: installation, RUN_UID: request.run_uid, WORKER: "true"}
    marks = {"name": name, "labels": labels, "annotations": {RUN_ID: request.run_id}}
    return copy.deepcopy(pod | {"metadata": merge(pod["metadata"], marks)})


def read_mark(found: Json, name: str) -> str:
    """Return the value of a label or an annotation, or "" if the object has neither."""
    metadata = found["metadata"]
    return str(((metadata.get("annotations") or {}) | (metadata.get("labels") or {})).get(name, ""))


def has_generated_name(found: Json) -> bool:
    """Whether Refloat chose the name. No user's name holds the run's uid or the node's digest."""
    uid, _, digest = read_mark(found, ATTEMPT).partition(".")
    return any(part in found["metadata"]["name"] for part in (uid, digest[:10]))

"""Refuses to give a resource an artifact that is a file on the executor's disk.

A task gets its input artifacts as files, but a resource gets only their URIs. Its pods can read a
URI in a bucket. They can read a local path only if they mount a volume there.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Final

from refloat.common.model import Json
from refloat.common.values import is_artifact, map_artifacts
from refloat.config.settings import Settings
from refloat.plan.manifests import mappings, select
from refloat.plan.model import Loop, Plan, Resource, Search, Task
from refloat.plan.terms import Read
from refloat.protocol.internal import AttemptRequest
from refloat_executor.failures import Failed, facts

FIX: Final = (
    "Make the step a task, set REFLOAT_STORE to a bucket, or mount the store in the resource's "
    "pods at the same path."
)
MESSAGE: Final = "a resource gets a path as its URI, and its pods cannot read the executor's files"


def is_unreadable_by_pods(uri: str, manifest: Json) -> bool:
    """Whether `uri` is a local path that no volume mount in the manifest covers."""
    if not (path := uri.removeprefix("file://")).startswith("/"):
        return False
    mounts = (m for _, mapping in mappings(manifest) for _, m in select(mapping, "volumeMounts.*"))
    return not any(PurePosixPath(path).is_relative_to(str(m.get("mountPath"))) for m in mounts)


def store_uri(settings: Settings) -> str:
    store = settings.store or str(settings.home / "store")
    return store if "://" in store else str(Path(store).expanduser().resolve())


def is_given_a_path(resource: Resource, plan: Plan, known: dict[str, Json]) -> bool:
    """Whether it is certain before the run that the resource gets an artifact from the store.

    What is not certain is left to `check_artifacts`, in the resource's attempt.
    """
    given = [known[name] for name in resource.artifacts if name in known]
    if any(is_artifact(each) and is_unreadable_by_pods(each["uri"] or "", None) for each in given):
        return True
    return any(output == "path" for output in _types_read_by(resource, plan))


def _types_read_by(resource: Resource, plan: Plan) -> Iterator[str]:
    """The declared type of each task output that the resource takes, unchanged, as an input."""
    for graph in plan.graphs.values():
        for node in graph.nodes.values():
            while isinstance(node.body, Loop | Search):
                node = node.body.each
            for term in node.inputs.values() if node.body is resource else ():
                match term:
                    case Read(address=("tasks", task, "outputs", name), keys=()):
                        maker = graph.nodes[task].body if task in graph.nodes else None
                        if isinstance(maker, Task) and name in maker.outputs:
                            yield maker.outputs[name].type


def check_artifacts(request: AttemptRequest, manifest: Json) -> None:
    """Raise Failed if the resource is given a URI that its pods cannot read."""
    assert isinstance(request.body, Resource)
    uris: list[str] = []
    given = [request.inputs.get(name) for name in request.body.artifacts]
    map_artifacts(given, lambda artifact: uris.append(artifact["uri"] or ""))
    for uri in uris:
        if is_unreadable_by_pods(uri, manifest):
            message = f"{MESSAGE}: {uri}"
            raise Failed(facts("prepare", "InvalidSpec", message, fix=FIX))

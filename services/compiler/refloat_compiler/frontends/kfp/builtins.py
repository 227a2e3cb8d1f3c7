"""The tasks that KFP performs without a container: importers, and creating and deleting claims.

The claim for a pipeline's workspace is made here too.
"""

from typing import Final

from refloat.common.values import check_json, whole_numbers
from refloat.documents.fields import Place
from refloat.plan.manifests import merge
from refloat.plan.model import Call, Graph, Manifest, NodeSpec, Resource, Task
from refloat.plan.terms import NOTHING, Constant, FirstOf, Join, MapOf, Read, Term
from refloat_compiler.capabilities import USE_KUBERNETES
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, flag, text
from refloat_compiler.frontends.kfp.definitions import RECOMPILE
from refloat_compiler.frontends.kfp.placeholders import TASK_UUID
from refloat_compiler.frontends.kfp.pod_values import mapping, non_empty
from refloat_compiler.frontends.kfp.scope import Scope

CLAIM_IMAGES: Final = ("argostub/createpvc", "argostub/deletepvc")
"""The images that mark a task as CreatePVC or DeletePVC. They are never pulled."""
WORKSPACE_CLAIM: Final = Join(parts=["workspace-", Read(address=("run", "uid"))])
_IMPORTER: Final = "$importer"
_IMPORTER_FIELDS: Final = (
    "artifactUri",
    "typeSchema",
    "metadata",
    "reimport",
    "downloadToWorkspace",
)


def read_importer(
    task: str, place: Place, inputs: dict[str, Term], scope: Scope, context: CompileContext
) -> NodeSpec:
    """The node for an importer. It runs nothing: it calls an empty graph that returns its input."""
    fields = place.fields(_IMPORTER_FIELDS)
    source = child(place, "artifactUri")
    # The task's input is preferred, because for an f-string the importer's own constant still holds
    # the SDK's unfilled markers.
    uri = inputs.get(text(source, "runtimeParameter") or "uri")
    if uri is None:
        constant = child(source, "constant") or child(source, "constantValue", "stringValue")
        uri = (
            constant.read(lambda written: scope.expand(written, task, inputs)) if constant else None
        )
    if uri is None:
        place.problem("the importer has no URI", RECOMPILE)
    written = fields.get("metadata")
    metadata = written and written.try_compute(
        lambda: scope.expand(whole_numbers(check_json(scope.dialect.value(written))), task, inputs)
    )
    artifact: dict[str, Term] = {
        "type": "path",
        "uri": uri or "",
        "metadata": metadata or Constant(value={}),
    }
    # The content may have changed. A version that differs in each run keeps the tasks that read the
    # artifact from being served by the cache.
    if flag(place, "reimport"):
        artifact["version"] = Read(address=("run", "uid"))
    if flag(place, "downloadToWorkspace"):
        message = (
            "an imported artifact is fetched for each task that reads it, not into the workspace"
        )
        context.note(fields["downloadToWorkspace"], message)
    context.graphs[_IMPORTER] = Graph(
        nodes={}, outputs={"artifact": Read(address=("params", "artifact"))}
    )
    return NodeSpec(inputs={"artifact": MapOf(entries=artifact)}, body=Call(graph=_IMPORTER))


def read_claim_task(
    place: Place, image: str, inputs: dict[str, Term], context: CompileContext
) -> NodeSpec:
    """The node that creates or deletes a PersistentVolumeClaim."""
    if not context.capabilities.creates_resources:
        place.problem("a volume claim needs a cluster", USE_KUBERNETES)
        return NodeSpec(body=Task())

    def given(name: str) -> Term:
        return Read(address=("inputs", name))

    if image.endswith("deletepvc"):
        resource = _claim(place, mapping(name=given("pvc_name")), NOTHING)
        return NodeSpec(inputs=inputs, body=resource.model_copy(update={"action": "delete"}))
    if all(isinstance(inputs.get(name), Constant) for name in ("pvc_name", "pvc_name_suffix")):
        place.problem("pvc_name and pvc_name_suffix are both given", "Give one of them.")
    generated = Join(parts=[given("$uuid"), FirstOf(options=[given("pvc_name_suffix"), ""])])
    metadata = mapping(
        name=FirstOf(options=[non_empty(given("pvc_name")), generated]),
        annotations=given("annotations"),
    )
    spec = mapping(
        accessModes=given("access_modes"),
        resources=mapping(requests=mapping(storage=given("size"))),
        storageClassName=given("storage_class_name"),
        volumeName=non_empty(given("volume_name")),
        dataSource=non_empty(given("data_source")),
    )
    resource = _claim(place, metadata, spec)
    resource.outputs["name"] = "metadata.name"
    return NodeSpec(inputs=inputs | {"$uuid": TASK_UUID}, body=resource)


def read_workspace(place: Place, scope: Scope) -> NodeSpec:
    """The node that creates the claim for the run's workspace."""
    place.fields(("size", "kubernetes"))
    patch = child(place, "kubernetes", "pvcSpecPatch")
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": text(place, "size")}},
    }
    spec = merge(spec, whole_numbers(scope.dialect.value(patch)) if patch else {})
    body = _claim(place, mapping(name=Read(address=("inputs", "name"))), Constant(value=spec))
    return NodeSpec(inputs={"name": WORKSPACE_CLAIM}, body=body)


def _claim(place: Place, metadata: Term, spec: Term) -> Resource:
    entries = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": metadata,
        "spec": spec,
    }
    lines = {"": place.line, "spec": place.line}
    return Resource(
        manifest=Manifest(
            term=MapOf(entries=entries), path=place.path, file=place.file, lines=lines
        )
    )

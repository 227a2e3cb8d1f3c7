"""The ways to run a Workflow: as a file or inside another pipeline, compiled or by Argo."""

from collections.abc import Callable, Sequence
from typing import Final

from refloat.documents.fields import Place
from refloat.plan.identity import digest
from refloat.plan.model import Call, Graph, NodeSpec, Resource
from refloat.plan.terms import Constant, Join, Read, Term, apply, text_operator
from refloat_compiler.frontends.argo.fields import by_name
from refloat_compiler.frontends.argo.scope import Scope
from refloat_compiler.frontends.argo.workflow import Workflow
from refloat_compiler.frontends.common.context import Interface, Source, Submission
from refloat_compiler.frontends.common.fields import built, child, items, kinds_of, laid_over, text
from refloat_compiler.frontends.common.manifests import read_manifest
from refloat_compiler.frontends.common.params import Param

VERSION: Final = "argoproj.io/v1alpha1"
TEMPLATE_KINDS: Final = ("WorkflowTemplate", "ClusterWorkflowTemplate")
_COMPILED: Final = "the Workflow is compiled: Refloat runs its steps, with no Argo"
_APPLIED: Final = "the Workflow is applied as a resource, for Argo to run"
_OF_THE_NODE: Final = text_operator(
    "trunc", apply("uuid", Read(address=("node", "id"))), Constant(value=8)
)


def is_argo(documents: list[Place]) -> bool:
    return not kinds_of(documents).isdisjoint(("Workflow", "CronWorkflow", *TEMPLATE_KINDS))


def compile_argo(documents: list[Place], source: Source) -> Interface:
    others = [each for each in documents if text(each, "kind") in TEMPLATE_KINDS]
    runnable = [each for each in documents if text(each, "kind") == "Workflow"]
    runnable = (
        runnable
        or [each for each in others if child(each, "spec", "entrypoint")][-1:]
        or others[:1]
    )
    for each in documents:
        if each not in (*runnable[:1], *others):
            fix = (
                "Refloat has no schedules: run its workflowSpec as a Workflow."
                if text(each, "kind") == "CronWorkflow"
                else "Keep one Workflow in a file, with its WorkflowTemplates."
            )
            each.problem(f"this {text(each, 'kind') or 'document'} is not supported here", fix)
    if not runnable:
        return Interface("", source.graph, {}, [])
    submission = source.submission
    if submission.environment.argo == "resource" and submission.capabilities.creates_resources:
        return _as_resource(runnable[0], others, source)
    workflow = Workflow(runnable[0], others, source.submission)
    interface = workflow.interface(source.graph)
    known = source.declare(interface)
    given: dict[str, Term] = {
        f"parameters.{name}": Read(address=("params", name)) for name in interface.params
    }
    uid = (
        Join(parts=[Read(address=("run", "uid")), "-", apply("uuid", source.graph)])
        if source.path
        else ""
    )
    name = text(runnable[0], "metadata", "name") if text(runnable[0], "kind") == "Workflow" else ""
    workflow.read(
        source.graph, Scope(params=known), given, name, uid, None if source.path else interface
    )
    return interface


def is_compiled(manifest: Place, submission: Submission) -> bool:
    """Whether a resource is a Workflow that Refloat is to run by itself."""
    if not manifest.is_mapping:
        return False
    if (text(manifest, "apiVersion"), text(manifest, "kind")) != (VERSION, "Workflow"):
        return False
    mode = submission.environment.argo
    capabilities = submission.capabilities
    if mode == "auto" and capabilities.has_cluster:
        # Until the cluster has answered, Argo is assumed to be installed.
        has_argo = submission.ask("serves", VERSION, "Workflow") is not False
        mode = "resource" if has_argo else "compiled"
    compiled = mode == "compiled" or not capabilities.creates_resources
    if capabilities.is_chosen:
        submission.note(manifest, _COMPILED if compiled else _APPLIED)
    return compiled


def as_call(
    manifest: Place,
    graph: str,
    submission: Submission,
    split: Callable[[str], list[Term]],
    others: Sequence[Place] = (),
) -> NodeSpec:
    """`split` finds the placeholders of the format around it, whose values become the call's
    inputs.
    """
    uid = Join(parts=[Read(address=("run", "uid")), "-", _OF_THE_NODE])
    inputs: dict[str, Term] = {
        "$uid": uid,
        "$name": Join(parts=[Read(address=("run", "id")), "-", _OF_THE_NODE]),
    }

    def passed(term: Term) -> Term:
        name = f"${digest(repr(term))[:8]}"
        inputs[name] = term
        return Read(address=("params", name))

    scope = Scope(split=lambda text: [p if isinstance(p, str) else passed(p) for p in split(text)])
    written = child(manifest, "metadata", "name")
    name = scope.template(written) if written else Read(address=("params", "$name"))
    Workflow(manifest, list(others), submission).read(
        graph, scope, {}, name, Read(address=("params", "$uid")), None
    )
    return NodeSpec(inputs=inputs, body=Call(graph=graph))


def refuse_templates(others: list[Place]) -> None:
    """For a Workflow that is applied as a resource."""
    for each in others:
        each.problem(
            "Argo finds its WorkflowTemplates in the cluster",
            "Apply it with kubectl, or set REFLOAT_ARGO=compiled.",
        )


def _as_resource(top: Place, others: list[Place], source: Source) -> Interface:
    refuse_templates(others)
    listed = by_name(items(top, "spec", "arguments", "parameters"), values=True)
    params = {name: Param("str", each.origin) for name, each in listed.items()}
    interface = Interface(
        text(top, "metadata", "name") or text(top, "metadata", "generateName").rstrip("-"),
        source.graph,
        params,
        [],
    )
    known = source.declare(interface)
    changed = [
        built(each, each.entries() | ({"value": known[name]} if name in known else {}))
        for name, each in listed.items()
    ]
    if known:
        top = laid_over(built(top, {"spec": {"arguments": {"parameters": changed}}}), top)
    source.submission.note(top, _APPLIED)
    node = NodeSpec(body=Resource(manifest=read_manifest(top, lambda place: place.text() or "")))
    source.submission.graphs[source.graph] = Graph(nodes={"workflow": node})
    return interface

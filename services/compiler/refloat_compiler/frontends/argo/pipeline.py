"""Compiles a file that holds an Argo Workflow, WorkflowTemplates or both.

The file's Workflow is run. If it has none, the last WorkflowTemplate with an entrypoint is run.
With REFLOAT_ARGO=resource the Workflow is not compiled, but applied for Argo to run.
"""

from refloat.documents.fields import Place
from refloat.plan.model import Graph, Manifest, NodeSpec, Resource
from refloat.plan.terms import FirstOf, Join, ListOf, MapOf, Read, Term, apply
from refloat_compiler.frontends.argo.embedding import APPLIED_NOTE, TEMPLATE_KINDS, refuse_templates
from refloat_compiler.frontends.argo.fields import by_name
from refloat_compiler.frontends.argo.scope import Scope
from refloat_compiler.frontends.argo.workflow import Workflow
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.common.fields import (
    child,
    items,
    kinds_of,
    make_place,
    overlay,
    text,
)
from refloat_compiler.frontends.common.manifests import entries_of, items_of, read_manifest
from refloat_compiler.frontends.common.params import Param


def is_argo(documents: list[Place]) -> bool:
    return not kinds_of(documents).isdisjoint(("Workflow", "CronWorkflow", *TEMPLATE_KINDS))


def compile_argo(documents: list[Place], source: Source) -> Interface:
    context = source.context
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
        context.graphs[source.graph] = Graph(nodes={})
        source.declare(interface := Interface("", source.graph, {}, []))
        return interface
    if context.environment.argo == "resource" and context.capabilities.creates_resources:
        return _as_resource(runnable[0], others, source)
    workflow = Workflow(runnable[0], others, context)
    interface = workflow.interface(source.graph)
    known = source.declare(interface)
    given: dict[str, Term] = {
        f"parameters.{name}": Read(address=("params", name)) for name in interface.params
    }
    # The main file takes the run's uid. A file that a task names needs one of its own.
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


def _as_resource(top: Place, others: list[Place], source: Source) -> Interface:
    """A graph whose one node applies the Workflow, with the given parameters written into it."""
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
        make_place(each, each.entries() | ({"value": known[name]} if name in known else {}))
        for name, each in listed.items()
    ]
    if known:
        top = overlay(make_place(top, {"spec": {"arguments": {"parameters": changed}}}), top)
    source.context.note(top, APPLIED_NOTE)
    manifest = read_manifest(top, lambda place: place.text() or "")
    # A task that names this file may pass values that exist only at run time.
    late = [name for name in listed if name not in known] if source.path else []
    if late:
        _read_parameters_from_inputs(manifest, late)
    inputs: dict[str, Term] = {name: Read(address=("params", name)) for name in late}
    node = NodeSpec(inputs=inputs, body=Resource(manifest=manifest))
    source.context.graphs[source.graph] = Graph(nodes={"workflow": node})
    return interface


def _read_parameters_from_inputs(manifest: Manifest, names: list[str]) -> None:
    """Have each of these parameters take the node's input of that name, if there is one."""
    top = entries_of(manifest.term)
    spec = entries_of(top["spec"])
    arguments = entries_of(spec["arguments"])
    parameters: list[Term] = []
    for fields in map(entries_of, items_of(arguments["parameters"])):
        if (name := fields.get("name")) in names:
            own = [fields["value"]] if "value" in fields else []
            value = FirstOf(options=[Read(address=("inputs", str(name))), *own])
            fields = fields | {"value": value}
        parameters.append(MapOf(entries=fields))
    arguments = arguments | {"parameters": ListOf(items=parameters)}
    spec = spec | {"arguments": MapOf(entries=arguments)}
    manifest.term = MapOf(entries=top | {"spec": MapOf(entries=spec)})

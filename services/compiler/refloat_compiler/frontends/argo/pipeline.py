"""Compiles a file that holds an Argo Workflow or CronWorkflow, WorkflowTemplates or both.

The file's Workflow is run. If it has none, the last WorkflowTemplate with an entrypoint is run.
With REFLOAT_ARGO=resource the Workflow is not compiled, but applied for Argo to run.

A file of templates that cannot run alone is a library, which can be checked and stored.
"""

from collections import defaultdict

from refloat.documents.argo_templates import TEMPLATE_KINDS
from refloat.documents.fields import Place
from refloat.plan.model import Graph, Manifest, NodeSpec, Resource
from refloat.plan.terms import FirstOf, Join, ListOf, MapOf, Read, Term, apply
from refloat_compiler.frontends.argo.cron import read_schedule
from refloat_compiler.frontends.argo.embedding import APPLIED_NOTE, refuse_templates
from refloat_compiler.frontends.argo.fields import by_name
from refloat_compiler.frontends.argo.scope import Scope
from refloat_compiler.frontends.argo.shelf import Shelf
from refloat_compiler.frontends.argo.workflow import Workflow
from refloat_compiler.frontends.common.context import CompileContext, Interface, Source
from refloat_compiler.frontends.common.fields import (
    child,
    entries,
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
    context, by_kind = source.context, defaultdict(list)
    for each in documents:
        by_kind[text(each, "kind")].append(each)
    templates = [each for each in documents if text(each, "kind") in TEMPLATE_KINDS]
    workflows = [*by_kind["Workflow"], *by_kind["CronWorkflow"]]
    for each in workflows[1:]:
        each.problem("a second workflow begins here", "Keep one in a file, with its templates.")
    for kind in (
        kind for kind in by_kind if kind not in ("Workflow", "CronWorkflow", *TEMPLATE_KINDS)
    ):
        if kind:
            context.note(
                by_kind[kind][0], f"as with `argo submit`, the file's {kind} is not created"
            )
        else:
            by_kind[kind][0].problem("this document has no `kind`", "Remove it.")
    with_entry = [each for each in templates if child(each, "spec", "entrypoint")]
    top = (workflows or with_entry[-1:] or templates)[0]
    is_applied = context.environment.argo == "resource" and context.capabilities.creates_resources
    if is_applied:
        interface = _as_resource(top, templates, source)
    elif workflows or source.path or not _accepts_libraries(context):
        interface = _compile(top, templates, by_kind["ConfigMap"], source)
    else:
        interface = _compile_or_check(top, templates, by_kind["ConfigMap"], source)
    if text(top, "kind") == "CronWorkflow":
        read_schedule(top, interface, context, is_main=source.path is None)
    return interface


def _accepts_libraries(context: CompileContext) -> bool:
    return context.environment.deploying or context.environment.accepts_libraries


def _compile(top: Place, templates: list[Place], maps: list[Place], source: Source) -> Interface:
    context, is_called = source.context, source.path is not None
    workflow = Workflow(top, Shelf(top, templates, context), context, maps)
    interface = workflow.interface(source.graph, is_called=is_called)
    known = source.declare(interface)
    given: dict[str, Term] = {
        f"parameters.{name}": Read(address=("params", name))
        for name, param in interface.params.items()
        if f"parameters.{name}" in workflow.arguments
        or param.required
        or param.given is not None
        or (is_called and name not in known)
    }
    # The main file takes the run's uid. A file that a task names needs one of its own.
    own_uid = Join(parts=[Read(address=("run", "uid")), "-", apply("uuid", source.graph)])
    name = text(top, "metadata", "name") if text(top, "kind") == "Workflow" else ""
    workflow.read(
        source.graph,
        Scope(params=known),
        given,
        name,
        own_uid if is_called else "",
        None if is_called else interface,
    )
    return interface


def _compile_or_check(
    top: Place, templates: list[Place], maps: list[Place], source: Source
) -> Interface:
    """Compile a file of templates to run. If it cannot run alone, check it as a library."""
    context, problems = source.context, top.problems
    before = len(problems)
    interface = _compile(top, templates, maps, source)
    # A value that was given is wrong whether or not the file can run.
    obstacles = [
        each
        for each in problems[before:]
        if not each.path.startswith("params.") or "required" in each.message
    ]
    if not obstacles:
        return interface
    problems[:] = [each for each in problems if each not in obstacles]
    context.graphs.clear()
    nodes: dict[str, NodeSpec] = {}
    for each in templates:
        library = Workflow(each, Shelf(each, templates, context), context, maps, is_library=True)
        checked = library.check_templates(f"{source.graph}/{library.name}")
        nodes |= {f"{library.name}_{name}": node for name, node in checked.items()}
    context.graphs[source.graph] = Graph(nodes=nodes)
    reason = f"{obstacles[0].path}: {obstacles[0].message}".removeprefix(": ")
    context.note(top, f"other workflows can use its templates, but it cannot run alone: {reason}")
    return Interface(interface.name, source.graph, {}, [])


def _as_resource(top: Place, others: list[Place], source: Source) -> Interface:
    """A graph whose one node applies the Workflow, with the given parameters written into it."""
    if text(top, "kind") == "CronWorkflow":
        top = _as_workflow(top)
    refuse_templates(top, others, source.context)
    listed = by_name(items(top, "spec", "arguments", "parameters"), values=True)
    params = {
        name: Param("str", each.origin, description=text(each, "description"))
        for name, each in listed.items()
    }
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


def _as_workflow(cron: Place) -> Place:
    """The Workflow that a CronWorkflow would create."""
    metadata: dict[str, object] = {"generateName": f"{text(cron, 'metadata', 'name')}-"}
    metadata |= {k: v for k, v in entries(cron, "metadata").items() if k == "namespace"}
    metadata |= entries(cron, "spec", "workflowMetadata")
    spec = child(cron, "spec", "workflowSpec") or make_place(cron, {})
    return make_place(
        cron, cron.entries() | {"kind": "Workflow", "metadata": metadata, "spec": spec}
    )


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

"""Handles a Workflow that is a resource inside another pipeline: a native task, or a Katib trial.

Such a Workflow is either applied to the cluster for Argo to run, or compiled to graphs that Refloat
runs itself. REFLOAT_ARGO decides, and by default Argo is used if the cluster has it.
"""

from collections.abc import Callable, Sequence
from typing import Final

from refloat.documents.argo_templates import references_in
from refloat.documents.fields import Place
from refloat.plan.identity import digest
from refloat.plan.model import Call, NodeSpec
from refloat.plan.terms import Constant, Join, Read, Term, apply, text_operator
from refloat_compiler.frontends.argo.scope import Scope
from refloat_compiler.frontends.argo.shelf import Shelf
from refloat_compiler.frontends.argo.workflow import Workflow
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, text

VERSION: Final = "argoproj.io/v1alpha1"
_COMPILED_NOTE: Final = "the Workflow is compiled: Refloat runs its steps, with no Argo"
APPLIED_NOTE: Final = "the Workflow is applied as a resource, for Argo to run"
_NODE_SUFFIX: Final = text_operator(
    "trunc", apply("uuid", Read(address=("node", "id"))), Constant(value=8)
)
"""Gives each node that runs a Workflow its own `workflow.name` and `workflow.uid`."""


def is_compiled(manifest: Place, context: CompileContext) -> bool:
    """Whether a resource is a Workflow that Refloat compiles. A note tells the user the choice."""
    if not manifest.is_mapping:
        return False
    if (text(manifest, "apiVersion"), text(manifest, "kind")) != (VERSION, "Workflow"):
        return False
    mode = context.environment.argo
    capabilities = context.capabilities
    if mode == "auto" and capabilities.has_cluster:
        # Until the cluster has answered, Argo is assumed to be installed.
        has_argo = context.ask_cluster("serves", VERSION, "Workflow") is not False
        mode = "resource" if has_argo else "compiled"
    compiled = mode == "compiled" or not capabilities.creates_resources
    if not compiled:
        refuse_templates(manifest, [], context)
    if capabilities.is_chosen:
        context.note(manifest, _COMPILED_NOTE if compiled else APPLIED_NOTE)
    return compiled


def as_call(
    manifest: Place,
    graph: str,
    context: CompileContext,
    split: Callable[[str], list[Term]],
    others: Sequence[Place] = (),
    adapt: Callable[[Place], Place] = lambda document: document,
) -> NodeSpec:
    """Compile a Workflow to the graph `graph`, and return a node that calls it.

    `split` parses the placeholders of the surrounding format, whose values become the call's
    inputs. `others` are the WorkflowTemplates in its file, and `adapt` is applied to each
    WorkflowTemplate that it uses.
    """
    uid = Join(parts=[Read(address=("run", "uid")), "-", _NODE_SUFFIX])
    inputs: dict[str, Term] = {
        "$uid": uid,
        "$name": Join(parts=[Read(address=("run", "id")), "-", _NODE_SUFFIX]),
    }

    def passed(term: Term) -> Term:
        name = f"${digest(repr(term))[:8]}"
        inputs[name] = term
        return Read(address=("params", name))

    scope = Scope(split=lambda text: [p if isinstance(p, str) else passed(p) for p in split(text)])
    written = child(manifest, "metadata", "name")
    name = scope.text_at(written) if written else Read(address=("params", "$name"))
    Workflow(manifest, Shelf(manifest, others, context, adapt), context).read(
        graph, scope, {}, name, Read(address=("params", "$uid")), None
    )
    return NodeSpec(inputs=inputs, body=Call(graph=graph))


def refuse_templates(workflow: Place, others: list[Place], context: CompileContext) -> None:
    """Refuse the WorkflowTemplates that come with a Workflow which is applied as a resource."""
    shelf = Shelf(workflow, [], context)
    sent = (shelf.sent.get(name) for name in references_in(workflow.tree))
    for each in (*others, *filter(None, sent)):
        each.problem(
            "Argo finds its WorkflowTemplates in the cluster",
            "Apply it with kubectl, or set REFLOAT_ARGO=compiled.",
        )

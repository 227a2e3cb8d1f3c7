"""Reads a call of a leaf template as a node, whichever body the template has."""

from refloat.common.durations import parse_duration
from refloat.documents.fields import Place
from refloat.plan.model import NodeSpec, Runnable
from refloat_compiler.frontends.argo.arguments import Arguments
from refloat_compiler.frontends.argo.container import ContainerReader
from refloat_compiler.frontends.argo.http import read_http
from refloat_compiler.frontends.argo.locations import in_repository
from refloat_compiler.frontends.argo.resource import read_resource
from refloat_compiler.frontends.argo.scope import NodeInputs, Scope
from refloat_compiler.frontends.argo.suspend import read_suspend
from refloat_compiler.frontends.argo.templates import Template


def read_leaf(
    template: Template, arguments: Arguments, scope: Scope, spec: dict[str, Place], *, result: bool
) -> NodeSpec:
    """`scope` has the template's inputs. With `result`, something reads its `outputs.result`."""
    context, fields = scope.surroundings.context, template.fields
    if template.body == "suspend":
        return read_suspend(template, arguments, scope, context)
    if location := fields.get("archiveLocation"):
        in_repository(location, scope, "", {})  # It is checked even if no artifact goes there.
    node_inputs = NodeInputs(scope)
    body: Runnable
    if template.body == "resource":
        body = read_resource(template, node_inputs, spec, context)
    elif template.body == "http":
        body = read_http(template, node_inputs, spec, context, result=result)
    else:
        body = ContainerReader(template, node_inputs, context).read(arguments, spec, result=result)
    timeouts = (
        scope.read_static(fields.get(key), parse_duration)
        for key in ("timeout", "activeDeadlineSeconds")
    )
    timeout = min(filter(None, timeouts), default=None)
    return NodeSpec(inputs=node_inputs.terms, timeout=timeout, body=body)

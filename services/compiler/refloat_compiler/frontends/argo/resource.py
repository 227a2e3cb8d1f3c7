"""Reads a `resource` template as a `Resource`.

Argo writes its success and failure conditions as Kubernetes label selectors whose keys are paths
into the object, such as `status.succeeded > 0`. They are translated to CEL.
"""

import json
import re
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat.documents.fields import Place
from refloat.expressions.jsonpath import segments_of
from refloat.plan.model import Resource
from refloat_compiler.frontends.argo.fields import AS_RESOURCE, read_fields
from refloat_compiler.frontends.argo.pod import in_namespace, read_embedded
from refloat_compiler.frontends.argo.scope import UNKNOWN, NodeInputs
from refloat_compiler.frontends.argo.templates import Template
from refloat_compiler.frontends.common import cel_paths
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import flag, make_place, overlay
from refloat_compiler.frontends.common.manifests import check_kind, read_manifest

_FIELDS: Final = ("action", "manifest", "successCondition", "failureCondition", "setOwnerReference")
_REQUIREMENT: Final = re.compile(
    r"\s*(?P<absent>!)?\s*(?P<key>[\w./-]+)"
    r"(?:\s*(?P<sign>==?|!=|[<>])\s*(?P<value>[\w.-]*)|\s+(?P<set>in|notin)\s*\((?P<values>[^()]*)\))?"
    r"\s*(?:,|$)"
)


def read_resource(
    template: Template, node_inputs: NodeInputs, spec: dict[str, Place], context: CompileContext
) -> Resource:
    place = template.fields["resource"]
    fields = read_fields(place, _FIELDS, context)
    action = node_inputs.graph_scope.read_static(fields.get("action"), str)
    if action not in ("create", "apply", "delete") and (action or "action" not in fields):
        fields.get("action", place).problem(
            f"the action {quote(action)} is not supported", AS_RESOURCE
        )
    elif action == "apply":
        context.note(
            fields["action"], "`apply` creates the object, and does not change one that exists"
        )
    written = read_embedded(fields.get("manifest") or make_place(place, ""), node_inputs)
    if written and "namespace" in spec:
        written = overlay(written, make_place(written, {"metadata": in_namespace(spec)}))
    resource = Resource(
        action="delete" if action == "delete" else "create",
        manifest=read_manifest(written or make_place(place, {}), node_inputs.body_scope.typed_at),
        success=node_inputs.graph_scope.read_static(
            fields.get("successCondition"), lambda t: selector(t, "&&")
        )
        or "true",
        failure=node_inputs.graph_scope.read_static(
            fields.get("failureCondition"), lambda t: selector(t, "||")
        ),
    )
    if written:
        check_kind(resource.manifest, written)
    else:
        resource.manifest.term = UNKNOWN
    # Without a success condition the step ends at once, and the object must go on working.
    resource.stays = not flag(place, "setOwnerReference") or "successCondition" not in fields
    for name, output in template.outputs.items():
        own = read_fields(output, ("name", "valueFrom", "description", "globalName"), context)
        sources = read_fields(own.get("valueFrom"), ("jsonPath", "jqFilter"), context)
        if len(sources) != 1:
            output.problem(
                "a resource's output is one of its fields", "Give it valueFrom.jsonPath."
            )
        for source in sources.values():
            resource.outputs[template.keys[name]] = source.read(_field) or "self"
    return resource


def selector(source: str, joiner: str) -> str:
    """The CEL for a condition.

    Its requirements are joined by `joiner`: all must hold for success (`&&`), and any one for
    failure (`||`).
    """
    tests, position = list[str](), 0
    while (found := _REQUIREMENT.match(source, position)) and len(tests) < 20:
        position = found.end()
        tests.append(_requirement(found))
    if position < len(source) or not tests:
        raise Invalid(
            f"{quote(source)} is not a condition",
            "Write status.phase == Done, or status.failed > 0.",
        )
    return f" {joiner} ".join(tests)


def _requirement(found: re.Match[str]) -> str:
    value = cel_paths.follow(cel_paths.ROOT, found["key"].split("."))
    sign = found["sign"] or found["set"]
    if sign in ("<", ">"):
        return cel_paths.comparison(value, sign, found["value"], text=False)
    choices = [found["value"]] if found["sign"] else (found["values"] or "").split(",")[:20]
    test = (
        " || ".join(cel_paths.comparison(value, "==", each.strip()) for each in choices)
        if sign
        else f"size({value}) > 0"
    )
    return f"{'!' if found['absent'] or sign in ('!=', 'notin') else ''}({test})"


def _field(path: str) -> str:
    """The CEL for an output's `jsonPath` or `jqFilter`, which may hold only keys and indexes."""
    steps = segments_of(path.strip().removeprefix("{").removesuffix("}"))
    if "*" in steps or any(step.startswith("-") for step in steps) or len(steps) > 12:
        raise Invalid(
            f"the path {quote(path)} is not supported", "Use only keys, and indexes from 0."
        )
    return "self" + "".join(
        f"[{int(step) if step.isdigit() else json.dumps(step)}]" for step in steps
    )

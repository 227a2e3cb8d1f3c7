"""Reads a task that is a Kubernetes resource, with its conditions and its outputs."""

import re

from refloat.common.problems import Invalid, quote, suggest
from refloat.documents.fields import Place
from refloat.plan.model import Resource
from refloat.plan.resource_kinds import VARIABLES
from refloat_compiler.frontends.common.manifests import check_kind, read_manifest
from refloat_compiler.frontends.native.container import TYPES
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.numbers import check_spelling
from refloat_compiler.frontends.native.references import check_functions, check_size, free_names
from refloat_compiler.frontends.native.scope import NodeInputs


def read_resource(fields: dict[str, Place], inputs: NodeInputs) -> Resource:
    place = fields["resource"]
    resource = Resource(manifest=read_manifest(place, inputs.text_at, check_spelling))
    check_kind(resource.manifest, place)
    for key in ("success", "failure"):
        setattr(resource, key, fields[key].read(_resource_expression) if key in fields else None)
    for name, output in named_entries(fields.get("outputs")).items():
        resource.outputs[name] = output.read(_resource_expression) or ""
    resource.artifacts = inputs.artifacts
    return resource


def _resource_expression(text: str) -> str:
    """Check a CEL expression over the resource, and return it without any `${{ }}` around it."""
    wrapped = re.fullmatch(r"(?s)\s*\$\{\{(.*)\}\}\s*", text)
    source = (wrapped[1] if wrapped else text).strip()
    if source in TYPES:
        raise Invalid("a resource's output is read from its status", "Write status.<field>.")
    check_size(source)
    check_functions(source)
    for name in free_names(source):
        if name not in VARIABLES:
            raise Invalid(f"{quote(name)} is not defined", suggest(name, VARIABLES, "names here"))
    return source

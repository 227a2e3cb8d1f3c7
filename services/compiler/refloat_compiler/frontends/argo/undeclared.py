"""Finds the parameters that a workflow reads although its `arguments` do not declare them.

`argo submit -p` adds any parameter. Refloat takes those that something would read, so that a
misspelt name is still a problem.
"""

import re
from typing import Final

from refloat.documents.fields import Place
from refloat.plan.terms import ABSENT
from refloat_compiler.frontends.argo.fields import parameter_text, set_fields
from refloat_compiler.frontends.argo.templates import Library, Template
from refloat_compiler.frontends.common.params import Param

_READ: Final = re.compile(r"workflow\.parameters(?:\.|\[\\?['\"])([A-Za-z0-9_-]{1,128})")


def undeclared_parameters(
    top: Place, entry: Template | None, library: Library, *, with_defaults: bool
) -> dict[str, Param]:
    """Each name that `workflow.parameters` is read by, and each input of the entrypoint."""
    params = {name: Param("str", top.origin) for name in _READ.findall(library.text)}
    params.pop("json", None)
    for name, place in entry.inputs.items() if entry else ():
        if name.startswith("parameters."):
            fields = set_fields(place)
            own = fields.get("value") or fields.get("default")
            value = own and (parameter_text(own) or own.value(lambda scalar: scalar.text))
            is_plain = with_defaults and isinstance(value, str) and "{{" not in value
            required = own is None and "valueFrom" not in fields
            params[name.partition(".")[2]] = Param(
                "str", place.origin, value if is_plain else ABSENT, required
            )
    return params

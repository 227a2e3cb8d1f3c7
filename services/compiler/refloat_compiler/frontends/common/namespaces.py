"""Handles the namespace that an Argo or a Katib file names.

The namespace decides which secrets the file's tasks can read, so the operator must allow it.
"""

import re

from refloat.common.problems import quote
from refloat.config.operator_file import ANY
from refloat.documents.fields import Place
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import make_place, text


def check_namespace(place: Place, namespace: str, context: CompileContext) -> bool:
    """Whether runs may use the namespace. If they may not, a problem is reported at `place`.

    When Refloat's own namespace is not known, as without a cluster, any valid name passes.
    """
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        place.problem(f"{quote(namespace)} is not a namespace", "Use up to 63 of a-z, 0-9 and -.")
        return False
    own = context.ask_cluster("namespace")
    if own is None:
        return True
    allowed = {own, *context.environment.config.allowed_namespaces}
    if namespace in allowed or ANY in allowed:
        return True
    place.problem(
        f"runs may not use the namespace {quote(namespace)}",
        f"Use Refloat's own, {own}. {context.environment.config.how_to_allow('namespaces')}",
    )
    return False


def with_secrets_of(namespace: str, place: Place, key: str = "") -> Place:
    """Rewrite a manifest for a back end that has no namespaces.

    Each secret's name gets the namespace as a prefix, so it is read from secrets/<namespace>.
    """
    if place.is_list:
        return make_place(place, [with_secrets_of(namespace, each) for each in place.items()])
    if not place.is_mapping:
        return place
    if key == "secretKeyRef":
        return make_place(place, place.entries() | {"name": f"{namespace}/{text(place, 'name')}"})
    entries = place.entries().items()
    return make_place(
        place, {name: with_secrets_of(namespace, each, name) for name, each in entries}
    )

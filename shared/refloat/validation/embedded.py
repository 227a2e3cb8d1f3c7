"""Reads the patches and manifests that a resource holds as text, such as Argo's `podSpecPatch`."""

import re
from collections.abc import Iterator
from contextlib import suppress

from refloat.common.model import Json
from refloat.documents import yaml_tree
from refloat.documents.fields import Place, Problems
from refloat.plan.manifests import select, subfield
from refloat.plan.resource_kinds import Kind


def embedded_documents(manifest: Json, kind: Kind) -> Iterator[tuple[str, Json]]:
    """Yield each such text's field and content. What the operator fills in reads as `$(later)`."""
    for path in kind.embedded:
        parent, _, key = path.rpartition(".")
        for field, mapping in select(manifest, parent):
            if not isinstance(text := mapping.get(key), str):
                continue
            # A text may be YAML only once its placeholders are filled in. The operator judges it.
            with suppress(yaml_tree.Unreadable):
                for tree in yaml_tree.parse(re.sub(r"\{\{.*?\}\}", "$(later)", text))[0]:
                    yield subfield(field, key), Place(tree, "", tree.line, Problems()).value()

"""Lets a component see an imported artifact's original `uri`, while its `path` is the local copy.

The SDK works out an artifact's path from its URI, so the SDK must be given the copy's path as the
URI. A few lines of Python, appended to the component's source, then put the bucket's URI back, as
KFP would give it.
"""

from typing import Final

from refloat.plan.model import Task
from refloat.plan.terms import Constant, Each, FirstOf, Join, ListOf, Read, Term, apply

_VARIABLE: Final = "KFP_IMPORTED_ARTIFACTS"
# This text is part of the task's command, and so of its identity. After any edit, stored results of
# these tasks are no longer kept or found in the cache.
_EPILOGUE: Final = f"""

def _restore_imported_uris():
    import json, os
    from kfp.dsl import Artifact
    uris_at, path_of = {{}}, {{}}
    for uris, paths in json.loads(os.environ["{_VARIABLE}"]):
        for uri, path in zip(uris, paths):
            if uri:
                uris_at.setdefault(path, []).append(uri)
                path_of[uri] = path
    plain_init, plain_path = Artifact.__init__, Artifact._get_path
    def init(self, *args, **kwargs):
        plain_init(self, *args, **kwargs)
        if uris_at.get(self.uri):
            self.uri = uris_at[self.uri].pop(0)
    def get_path(self):
        is_moved = getattr(self, "custom_path", None)
        return (not is_moved and path_of.get(self.uri)) or plain_path(self)
    if path_of:
        Artifact.__init__, Artifact._get_path = init, get_path

_restore_imported_uris()
"""


def imported_uri(name: str, inputs: dict[str, Term]) -> Term:
    """A term for the URI of an input that is in a bucket outside the store, or else for null.

    For a list of artifacts the term gives a list. The executor replaces the URI in each artifact
    that it fetches, so the original is added to `inputs` as plain data.
    """
    inputs[f"$uri.{name}"] = apply("imported_uri", inputs[name])
    return Read(address=("inputs", f"$uri.{name}"))


def restore_uris(task: Task, names: list[str], inputs: dict[str, Term]) -> None:
    """Append the epilogue to a task whose command ends with the source of its Python function."""

    def listed(term: Term) -> Term:
        return apply("flatten", FirstOf(options=[term, Constant(value=[])]))

    pairs: list[Term] = []
    # The SDK constructs the artifacts in this order, and the epilogue hands out the URIs in turn.
    for name in sorted(names):
        artifacts = listed(Read(address=("artifacts", name)))
        paths = Each(items=artifacts, term=Read(address=("each", "path")))
        pairs.append(ListOf(items=[listed(imported_uri(name, inputs)), paths]))
    task.env[_VARIABLE] = ListOf(items=pairs)
    task.command[-1] = Join(parts=[task.command[-1], _EPILOGUE])

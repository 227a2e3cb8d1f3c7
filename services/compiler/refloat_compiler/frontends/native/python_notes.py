"""Reads the field `python`, which only the decorators write. See refloat/steps/tracing.py.

The user never sees such a source. So each of its fields is given the file and the line of the
Python that made it, and every problem, at submission or later, then points there.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from refloat.common.model import Json
from refloat.common.values import map_artifacts
from refloat.documents import yaml_tree
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar, Tree
from refloat.protocol.bundles import path_from_main
from refloat_compiler.frontends.common.context import CompileContext, Source


@dataclass
class PythonNotes:
    is_traced: bool = False
    optional: Collection[str] = ()
    """The parameters whose default is None."""
    plans: Collection[str] = ()
    """The paths of the steps that call a dynamic pipeline."""
    spreads: bool = False
    """Whether the output `result` holds the run's outputs, if it turns out to be a map."""


def read_notes(top: Place, source: Source) -> PythonNotes:
    """It also changes the lines of `top`, and adds their code's digest to pickled constants."""
    if (place := top.entries().get("python")) is None:
        return PythonNotes()
    notes = place.value()
    try:
        lines = {
            p: (path_from_main(source.path, f), int(n)) for p, (f, n) in notes["lines"].items()
        }
        found = PythonNotes(
            True, {*notes["optional"]}, {*notes["plans"]}, bool(notes.get("spreads"))
        )
        _annotate(top.tree, "", lines[""], lines, source.context)
        for path, option in notes.get("unused", {}).items():
            at = replace(place, path=path, file=lines[path][0], line=lines[path][1])
            source.context.note(at, f"`{option}` has no effect in a pipeline that is called")
    except (TypeError, KeyError, ValueError, AttributeError):
        place.problem("only Refloat's decorators write this field", "Remove it.")
        return PythonNotes()
    return found


def _annotate(
    tree: Tree,
    path: str,
    where: tuple[str, int],
    lines: dict[str, tuple[str, int]],
    context: CompileContext,
) -> None:
    tree.line = where[1]
    if isinstance(tree, yaml_tree.Sequence):
        for item in tree.items:
            _annotate(item, f"{path}[]", where, lines, context)
    elif isinstance(tree, yaml_tree.Mapping):
        names = tree.entries.get("names")
        if (
            path.endswith(".metadata")
            and "python" in tree.entries
            and isinstance(names, yaml_tree.Sequence)
        ):
            code = context.code.reach(n.text for n in names.items if isinstance(n, Scalar)).digest
            tree.entries["code"] = Scalar(where[1], code, plain=False)
        for key, inner in tree.entries.items():
            inner_path = f"{path}.{key}" if path else key
            tree.key_files[key], tree.key_lines[key] = at = lines.get(inner_path, where)
            _annotate(inner, inner_path, at, lines, context)


def with_code(value: Json, context: CompileContext) -> Json:
    """A parameter's value, with the digest of its code added to each pickle that names some."""

    def add(artifact: Json) -> Json:
        if not isinstance(names := artifact["metadata"].get("names"), list):
            return artifact
        code = context.code.reach(map(str, names)).digest
        return artifact | {"metadata": artifact["metadata"] | {"code": code}}

    return map_artifacts(value, add)

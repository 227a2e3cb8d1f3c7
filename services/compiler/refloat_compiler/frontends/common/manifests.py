"""Reads a Kubernetes manifest whose values may hold placeholders, for any front end.

The manifest becomes one term, and the line of each field is kept, so that an error from the API
server can name the line. The module also deals with `$(NAME)`, which Kubernetes expands in a
container's command, arguments and variables.
"""

import re
from collections.abc import Callable, Collection
from typing import Final, TypeAlias

from refloat.common.model import Json
from refloat.common.values import check_json
from refloat.config.task_settings import is_text_field
from refloat.documents.fields import Place
from refloat.plan.manifests import subfield
from refloat.plan.model import Manifest
from refloat.plan.terms import Constant, Convert, Join, ListOf, MapOf, Read, Term

ParseText: TypeAlias = Callable[[Place], Term]
"""Turns a scalar into a term, by the placeholder syntax of the calling format."""

_VARIABLE: Final = re.compile(r"\$\$|\$\(([\w.-]+)\)")


def read_manifest(
    place: Place, parse_text: ParseText, check: Callable[[Place], None] | None = None
) -> Manifest:
    """Read the manifest at `place`.

    Where Kubernetes wants text, an unquoted `1` or `true` is read as text, as its author meant.
    `check` is called for each scalar without placeholders in any other field.
    """
    lines: dict[str, int] = {}
    is_config_map = "kind" in place.entries() and place.entries()["kind"].value() == "ConfigMap"

    def read(here: Place, field: str, keys: tuple[str, ...]) -> Term:
        lines[field] = here.line
        if here.is_mapping:
            entries = here.entries().items()
            return _constant_folded(
                MapOf(entries={k: read(p, subfield(field, k), (*keys, k)) for k, p in entries})
            )
        if here.is_list:
            items = [read(p, subfield(field, n), (*keys, "*")) for n, p in enumerate(here.items())]
            return _constant_folded(ListOf(items=items, splice=_is_argument((*keys, "*"))))
        if here.is_null:
            return Constant(value=None)
        term = parse_text(here)
        if _is_argument(keys) or (_is_argument((*keys, "*")) and not isinstance(term, str)):
            return as_argument(term)
        if is_text_field(keys) or (is_config_map and keys[0] == "data"):
            return term if isinstance(term, str) else Convert(term=term, to="str")
        if term == here.text():
            if check:
                check(here)
            return _constant(here.try_compute(lambda: check_json(here.value())))
        return term

    return Manifest(term=read(place, "", ()), path=place.path, file=place.file, lines=lines)


def check_kind(manifest: Manifest, place: Place) -> None:
    for key in ("apiVersion", "kind"):
        if place.is_mapping and not isinstance(entries_of(manifest.term).get(key), str):
            place.problem(f"the manifest needs `{key}`, as plain text", "Add it, as for kubectl.")


def as_argument(term: Term) -> Term:
    """Escape the values in `term`, so that Kubernetes expands `$(NAME)` only in literal text."""
    if isinstance(term, Join):
        parts = (p if isinstance(p, str) else Join(parts=[p]) for p in term.parts)
        return Join(
            parts=[p if isinstance(p, str) else Convert(term=p, to="argument") for p in parts]
        )
    return term if isinstance(term, str) else Convert(term=term, to="argument")


def expand_variables(term: Term, declared: Collection[str], *, escapes: bool = True) -> Term:
    """Make a term that expands `$(NAME)` itself, as Kubernetes would in an argument.

    Only the `declared` variables are expanded. With `escapes`, `$$` becomes `$`. The escaping that
    `as_argument` added is removed.
    """
    if isinstance(term, Convert) and term.to == "argument":
        return term.term
    if isinstance(term, Join):
        return Join(
            parts=[expand_variables(part, declared, escapes=escapes) for part in term.parts]
        )
    if not isinstance(term, str):
        return term
    parts: list[Term] = []
    position = 0
    for found in _VARIABLE.finditer(term):
        if found[1] in declared or (escapes and not found[1]):
            parts += [
                term[position : found.start()],
                Read(address=("env", found[1])) if found[1] else "$",
            ]
            position = found.end()
    return Join(parts=[*parts, term[position:]]) if parts else term


def entries_of(term: Term | None) -> dict[str, Term]:
    """The entries of a term that is a map, whether or not it was folded into a constant."""
    if isinstance(term, Constant) and isinstance(term.value, dict):
        return {key: _constant(value) for key, value in term.value.items() if value is not None}
    return term.entries if isinstance(term, MapOf) else {}


def items_of(term: Term | None) -> list[Term]:
    """The items of a term that is a list, whether or not it was folded into a constant."""
    if isinstance(term, Constant) and isinstance(term.value, list):
        return [_constant(value) for value in term.value]
    return term.items if isinstance(term, ListOf) else []


def _constant(value: Json) -> Term:
    return value if isinstance(value, str) else Constant(value=value)


def _constant_folded(term: MapOf | ListOf) -> Term:
    """One constant in place of a map or a list whose parts are all constant."""
    parts = list(term.entries.values()) if isinstance(term, MapOf) else term.items
    if not all(isinstance(part, str | Constant) for part in parts):
        return term
    values = [part.value if isinstance(part, Constant) else part for part in parts]
    return Constant(
        value=dict(zip(term.entries, values, strict=True)) if isinstance(term, MapOf) else values
    )


def _is_argument(keys: tuple[str, ...]) -> bool:
    """Whether Kubernetes expands `$(NAME)` in this field. In `keys`, `*` is any list index."""
    in_container = {"containers", "initContainers", "container", "script", "sidecars"} & set(keys)
    ends = keys[-2:] in (("command", "*"), ("args", "*")) or keys[-3:] == ("env", "*", "value")
    return bool(in_container) and ends

"""Reads a pipeline's `labels`, and its `previous`, which finds earlier runs by their labels."""

import re
from typing import Final

from refloat.common import limits
from refloat.common.problems import Invalid, quote
from refloat.common.values import to_text
from refloat.documents.fields import Place
from refloat.plan.previous import Previous
from refloat.plan.terms import Term, addresses
from refloat.protocol.events import LABEL_PATTERN
from refloat_compiler.frontends.common.context import Interface, Source
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.scope import Scope

_MAX_PREVIOUS: Final = 10


def with_previous(place: Place | None, scope: Scope) -> Scope:
    """The scope in which the earlier runs can be read. Their outputs may hold artifacts."""
    if not (names := list(named_entries(place))):
        return scope
    paths = [("previous",), *(("previous", name) for name in names)]
    return scope.extended({"previous": dict.fromkeys(names)}, paths)


def read_labels(place: Place | None, scope: Scope, source: Source) -> dict[str, Term]:
    given = source.context.environment.labels
    if place and source.is_called:
        source.context.note(place, "`labels` has no effect in a pipeline that is called")
    terms = {}
    for name, each in _entries(place).items():
        terms[name] = _read_value(each, scope)
        if name in given and _reads_tasks(terms[name]) and not source.is_called:
            fix = "Leave it out of the submission."
            each.problem("the run is given this label, which the pipeline works out itself", fix)
    if place and len(terms.keys() | given.keys()) > limits.LABELS:
        place.problem(f"a run may have {limits.LABELS} labels", "Make some of them outputs.")
    return terms


def read_previous(
    place: Place | None, scope: Scope, source: Source, pipeline: Interface
) -> dict[str, Previous]:
    if place is None:
        return {}
    environment, entries = source.context.environment, named_entries(place)
    if source.is_called:
        fix = "Move it to the main pipeline, and pass what it finds under `params`."
        place.problem("a pipeline that is called has no earlier runs of its own", fix)
    elif not (pipeline.name or environment.is_stored):
        place.problem(
            "earlier runs are found by the pipeline's name", "Give the pipeline a `name`."
        )
    if len(entries) > _MAX_PREVIOUS:
        place.problem(f"a pipeline may look for {_MAX_PREVIOUS} earlier runs", "Remove some.")
    found = {}
    for name, each in entries.items():
        wanted = _entries(each.fields(("labels",)).get("labels"))
        for label in wanted.keys() - pipeline.labels.keys() - environment.labels.keys():
            message = f"`previous` looks for the label {label}, which this run will not have"
            source.context.note(wanted[label], message)
        found[name] = Previous(
            labels={label: _read_wanted(value, scope) for label, value in wanted.items()},
            by_labels_alone=any(_reads_tasks(pipeline.labels.get(label, "")) for label in wanted),
        )
    return found


def _entries(place: Place | None) -> dict[str, Place]:
    entries = place.entries() if place else {}
    for name, each in entries.items():
        if not re.fullmatch(LABEL_PATTERN, name):
            fix = (
                "Use 1 to 63 letters, digits and any of _ . / -, starting with a letter or a digit."
            )
            each.problem(f"{quote(name)} is not a label's name", fix)
        elif each.is_null:
            each.problem("the label has no value", "Give it text, a number, or true or false.")
    return entries


def _read_value(place: Place, scope: Scope) -> Term:
    if isinstance(value := place.value(), bool):
        return to_text(value)  # YAML's `True` must be what a condition gives.
    term = place.read(scope.text) or ""
    if isinstance(term, str):
        place.try_compute(lambda: _within_limit(term))
    return term


def _read_wanted(place: Place, scope: Scope) -> str:
    if isinstance(value := place.value(), bool):
        return to_text(value)
    return scope.read_static(place, _within_limit) or ""


def _within_limit(text: str) -> str:
    if len(text) > limits.LABEL_CHARS:
        raise Invalid(f"a label may have {limits.LABEL_CHARS} characters", "Shorten it.")
    return text


def _reads_tasks(term: Term) -> bool:
    return any(address[0] == "tasks" for address in addresses(term))

"""Builds terms for the values in kfp-kubernetes settings.

A value may come from a parameter, and one that is null or empty drops its setting. So these terms
are absent when they are empty, and an absent term is left out of the map or the list around it.
"""

from dataclasses import dataclass, replace

from refloat.documents import yaml_tree
from refloat.documents.fields import Place
from refloat.plan.terms import (
    NOTHING,
    Convert,
    FirstOf,
    IfPresent,
    ListOf,
    MapOf,
    Read,
    Term,
    apply,
)
from refloat_compiler.frontends.common.fields import entries
from refloat_compiler.frontends.kfp.placeholders import Placeholders
from refloat_compiler.frontends.kfp.scope import Scope


def non_empty(term: Term) -> Term:
    """A term that is absent when `term` is null, empty, zero or false."""
    return FirstOf(options=[apply("or_null", term)])


def listed(terms: list[Term]) -> Term:
    """A list of the terms that are present, with nested lists spliced in. Absent if it is empty."""
    return non_empty(ListOf(items=terms, splice=True))


def mapping(**fields: Term) -> Term:
    """A map of the fields that are present. Absent if it is empty."""
    return non_empty(MapOf(entries=fields))


def only_if_given(name: Term, term: Term) -> Term:
    """`term`, which is absent when `name` is null or empty."""
    return IfPresent(test=non_empty(name), then=term, otherwise=NOTHING)


@dataclass
class PodValues:
    """Reads the values in one task's settings, and adds the inputs that they need to its node."""

    scope: Scope
    placeholders: Placeholders

    def text(self, place: Place | None) -> Term:
        return (place and place.read(self.placeholders.text)) or ""

    def texts(self, place: Place | None) -> Term:
        pairs = [(self.placeholders.text(k), self.text(v)) for k, v in entries(place).items()]
        return non_empty(apply("map", *(term for pair in pairs for term in pair)))

    def metadata(self, place: Place | None) -> Term:
        fields = place.fields(("labels", "annotations")) if place else {}
        return mapping(**{key: self.texts(each) for key, each in fields.items()})

    def name(self, item: Place, key: str, others: tuple[str, ...]) -> Term:
        """The name in the field `<key>Parameter`, or else in `key`. Absent if it is null.

        `others` are the other fields that `item` may have.
        """
        fields = item.fields((key, f"{key}Parameter", *others))
        spec = fields.get(f"{key}Parameter")
        return non_empty(self.input(spec) if spec else self.text(fields.get(key)))

    def json(self, spec: Place) -> Read:
        """Like `input`, for a value that may arrive as JSON text."""
        read, inputs = self.input(spec), self.placeholders.inputs
        parsed = apply("parsed", non_empty(inputs[read.address[1]]))
        inputs[read.address[1]] = Convert(term=parsed, to="whole")
        return read

    def input(self, spec: Place, only: tuple[str, ...] = ()) -> Read:
        """Add an input to the node for a parameter's spec, and return the term that reads it.

        The spec refers to the DAG around the task. With `only`, its other entries are ignored.
        """
        if only:
            kept = {key: each.tree for key, each in spec.entries().items() if key in only}
            lines = dict.fromkeys(kept, spec.line)
            spec = replace(spec, tree=yaml_tree.Mapping(spec.line, kept, lines))
        task, inputs = self.placeholders.task, self.placeholders.inputs
        name = f"$kubernetes.{sum(key.startswith('$kubernetes') for key in inputs)}"
        scope = self.scope
        inputs[name] = scope.channel(task, spec) or scope.constant(task, spec, None, inputs)
        return Read(address=("inputs", name))

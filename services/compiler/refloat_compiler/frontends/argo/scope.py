"""What `{{ }}` can read at one place in a workflow, and how text becomes a term.

`{{name}}` reads a variable, and `{{=…}}` holds an expression. A leaf template's body cannot read
its graph, so `NodeInputs` makes each variable that it uses an input of the node.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Final, TypeAlias, TypeVar

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.expressions.golang import conditions
from refloat.plan.terms import (
    ABSENT,
    Constant,
    FirstOf,
    IfPresent,
    Join,
    Read,
    Term,
    addresses,
    apply,
    evaluate,
    text_operator,
)
from refloat_compiler.frontends.argo.expressions import Undefined, parse_expr
from refloat_compiler.frontends.argo.fields import meaning
from refloat_compiler.frontends.argo.functions import ELEMENT
from refloat_compiler.frontends.argo.surroundings import Surroundings

T = TypeVar("T")
Variables: TypeAlias = Mapping[str, Callable[[], Term]]
"""Variables by dotted name. Each is a function that makes the term, because a read may have to be
checked or recorded."""

_TAG: Final = re.compile(r"\{\{(?!\{)(.*?)\}\}", re.DOTALL)
_ROOTS: Final = re.compile(
    r"(item|retries)$|(item|lastRetry|steps|tasks|inputs|outputs|workflow|pod|node)\."
)
_ATTEMPT_ONLY: Final = "Only a container's command, script or variables can read it."
_UNSUPPORTED: Final = {
    r"lastRetry": "It is known in a retry's `expression`. Its duration is only for a single step.",
    r"(steps|tasks)\.[^.]+\.exitCode$": "Only a single container has an exit code. Read `status`.",
    r"(retries|pod\.name|workflow\.duration)$": _ATTEMPT_ONLY,
    r"(steps|tasks)\.[^.]+\.(id|ip|startedAt|finishedAt|hostNodeName)$": (
        "Have the step print it, and read its outputs.result."
    ),
}
_HOW_TO_DEFINE: Final = {
    "workflow.parameters.": "Add it to the workflow's `arguments`, or pass it with -p.",
    "workflow.labels.": "Add it to the workflow's `labels`, or pass it with --label.",
    "workflow.outputs.": "Give some output that `globalName`.",
}
UNKNOWN: Final = Read(address=("params", "$unknown"))
"""Stands for a value in a plan that will never run, so that its absence is no further problem."""
_LISTED: Final = ("inputs.parameters", "workflow.parameters")
"""In a plain placeholder these give the parameters as JSON. In an expression they would be maps."""


def as_json(values: Mapping[str, Term]) -> Term:
    """The parameters among `values`, as Argo's JSON list of names and values."""
    listed = [
        apply("map", "name", key.removeprefix("parameters."), "value", term)
        for key, term in values.items()
        if key.startswith("parameters.")
    ]
    return text_operator("go.json", apply("list", *listed))


def as_variables(terms: Mapping[str, Term]) -> Variables:
    """Variables for terms that are already made, and whose reading needs no check."""
    return {name: partial(terms.__getitem__, name) for name in terms}


def joined(parts: list[Term]) -> Term:
    """One term for the text of `parts`, end to end."""
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return parts[0] if len(parts) == 1 else Join(parts=parts)


@dataclass(frozen=True)
class Scope:
    layers: tuple[Variables, ...] = ()
    """The variables, innermost first."""
    split: Callable[[str], list[Term]] = field(default=lambda text: [text])
    """Parses the placeholders of the surrounding format, if the workflow is inside another
    pipeline."""
    params: Mapping[str, Json] = field(default_factory=dict)
    """The values of the parameters that are static."""
    around: Surroundings | None = None
    """None only in the scope that a workflow is given, to which it adds its own variables."""
    open: tuple[str, ...] = ()
    """Any variable whose name starts with one of these is `UNKNOWN`, unless it is defined."""

    @property
    def surroundings(self) -> Surroundings:
        assert self.around is not None
        return self.around

    def extended(self, variables: Variables) -> "Scope":
        return replace(self, layers=(variables, *self.layers))

    def resolve(self, path: Sequence[str], *, in_expression: bool = False) -> Term:
        """The term for a variable, given the parts of its name. Raises Invalid if there is none."""
        name, keys = ("item", path[1:]) if path[0] == "item" else (".".join(path), ())
        for layer in (layer for layer in self.layers if name in layer):
            term = layer[name]()
            if name == "item" and not keys:
                return text_operator("loop.value" if in_expression else "loop.item", term)
            for key in keys:
                term = text_operator("loop.field", term, key)
            return term
        if name.startswith(self.open):
            return UNKNOWN
        for pattern in (pattern for pattern in _UNSUPPORTED if re.match(pattern, name)):
            raise Invalid(f"{name} is not supported here", _UNSUPPORTED[pattern])
        known = [each for layer in self.layers for each in layer]
        near = [each for each in known if each.startswith(".".join(path[:2]))]
        fix = suggest(name, near or known, "variables")
        if advice := next((v for k, v in _HOW_TO_DEFINE.items() if name.startswith(k)), ""):
            fix = f"{suggest(name, near, 'variables')} {advice}" if near else advice
        raise Undefined(f"{quote(name)} is not defined here", fix)

    def expression(self, source: str) -> Term:
        return parse_expr(source, partial(self.resolve, in_expression=True))

    def parts(self, text: str, *, raw: bool = False) -> Iterator[Term]:
        """Split `text` into literal pieces and placeholders. Only a literal piece is a `str`.

        A placeholder's term gives text. With `raw` it gives the value itself, as an artifact needs.
        """
        if "\0" in text:
            raise Invalid("a NUL character cannot be passed to a program", "Remove it.")
        for piece in self.split(text):
            if not isinstance(piece, str):
                yield text_operator("text", piece)
                continue
            position = 0
            for tag in _TAG.finditer(piece):
                name = tag[1].strip()
                if name in _LISTED:
                    name += ".json"
                # As in Argo, any other text in braces stays as it is, since it may be another
                # tool's template.
                if tag[1].startswith("=") or _ROOTS.match(name):
                    term = (
                        self.expression(tag[1][1:])
                        if tag[1][0] == "="
                        else self.resolve(name.split("."))
                    )
                    yield from filter(None, [piece[position : tag.start()]])
                    yield term if raw else text_operator("go.text", term)
                    position = tag.end()
            if "{{=" in piece[position:]:
                raise Invalid(
                    "{{= is not closed", "Pass any outer value in as a workflow parameter."
                )
            yield from filter(None, [piece[position:]])

    def text(self, text: str) -> Term:
        return joined(list(self.parts(text)))

    def text_at(self, place: Place) -> Term:
        return place.read(self.text) or ""

    def typed_at(self, place: Place) -> Term:
        """Like `text_at`, but an unquoted placeholder may give a number or a list, as in YAML."""
        term = self.text_at(place)
        plain = isinstance(place.tree, Scalar) and place.tree.plain and not isinstance(term, str)
        return text_operator("loose", term, Constant(value=True)) if plain else term

    def structure(self, place: Place) -> Term:
        """The term for any YAML value with placeholders in it."""
        if place.is_list:
            return apply("list", *map(self.structure, place.items()))
        if place.is_mapping:
            entries = sorted(place.entries().items())
            return apply("map", *(t for key, item in entries for t in (key, self.structure(item))))
        if isinstance(value := place.value(meaning), str):
            return self.text_at(place)
        return Constant(value=value)

    def condition(self, text: str) -> Term:
        """The term for a `when`.

        Argo puts the values into the text before it parses it, so a value may bring quotes or
        operators. The term therefore keeps the pieces of text, and parses them when it is
        evaluated.
        """
        if len(text) > limits.EXPRESSION_CHARS:
            raise Invalid("the condition is too long", "Compute the value in a step.")
        pieces, values = [""], list[Term]()
        for part in self.parts(text):
            if isinstance(part, str):
                pieces[-1] += part
            else:
                pieces.append("")
                values.append(or_null(part))
        conditions.check(pieces)
        return FirstOf(options=[text_operator("when", Constant(value=pieces), *values)])

    def static_value(self, term: Term) -> Json:
        """The term's value if it is static, and otherwise ABSENT."""
        read = (each for each in addresses(term) if each != ELEMENT.address)
        if all(each[0] == "params" and each[1] in self.params for each in read):
            with suppress(Invalid):
                return evaluate(term, {"params": self.params})
        return ABSENT

    def read_static(self, place: Place | None, read: Callable[[str], T]) -> T | None:
        """Evaluate a field that must be static, and convert its text with `read`."""

        def resolve(text: str) -> T | None:
            if (value := self.static_value(term := self.text(text))) is ABSENT:
                if UNKNOWN.address in addresses(term) or (self.around and self.around.is_library):
                    return None
                raise Invalid(
                    "this needs a value that is known at submission", "Use a plain value."
                )
            return read(value)

        return place.read(resolve) if place else None


def or_null(term: Term) -> Term:
    """A term that is null where `term` is absent."""
    return IfPresent(test=term, then=term, otherwise=Constant(value=None))


def required(term: Term, what: str) -> Term:
    """A term that fails with a message about `what` where `term` is absent or null."""
    if isinstance(term, str):
        return term
    fix = "The step that gives it was skipped or has failed. Give it a default."
    return FirstOf(options=[term, text_operator("fail", f"there is no value for {what}", fix)])


@dataclass
class NodeInputs:
    """Collects what a leaf template's body reads as the inputs of its node."""

    graph_scope: Scope
    """The scope around the node, whose terms read the graph."""
    terms: dict[str, Term] = field(default_factory=dict)

    @property
    def body_scope(self) -> Scope:
        """A scope with the same variables, whose terms read inputs. Each read adds its input."""
        layers: list[Variables] = [
            {name: partial(self._variable, name) for name in layer}
            for layer in self.graph_scope.layers
        ]
        return replace(self.graph_scope, layers=tuple(layers), split=self._split, params={})

    def duration(self) -> Term:
        """`workflow.duration`, which only a body can read, because it needs a clock."""
        return text_operator("since", self.body_scope.resolve(["workflow", "creationTimestamp"]))

    def add(self, name: str, term: Term) -> Term:
        """Make `term` an input, unless it is constant, and return the term for the body to use."""
        if not any(addresses(term)):
            return term
        self.terms[name] = term
        return Read(address=("inputs", name))

    def _variable(self, name: str) -> Term:
        return self.add(name, self.graph_scope.resolve(name.split(".")))

    def _split(self, text: str) -> list[Term]:
        pieces = self.graph_scope.split(text)
        return [p if isinstance(p, str) else self.add(next(addresses(p))[1], p) for p in pieces]

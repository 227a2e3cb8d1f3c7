"""What `${{ }}` expressions can read at one place in a pipeline, and how text becomes a term.

A `Scope` checks each reference, and evaluates an expression at once if it is static. A task's body
cannot read its graph, so `NodeInputs` makes each expression in it an input of the node.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Final, TypeVar

from refloat.common.model import Json
from refloat.common.problems import Invalid
from refloat.common.values import check_json, to_text
from refloat.documents.fields import Place
from refloat.expressions import budget
from refloat.expressions.cel import STRING
from refloat.plan.terms import (
    ABSENT,
    Address,
    Cel,
    Constant,
    Join,
    Read,
    Term,
    addresses,
    apply,
    evaluate,
)
from refloat_compiler.frontends.native import numbers
from refloat_compiler.frontends.native.references import Names, parse_expression

T = TypeVar("T")

OPEN: Final = "${{"
_PIECE: Final = re.compile(rf"{STRING}|\}}\}}|[{{}}]")
_CONCATENATES: Final = re.compile(r"\+\s*string\(|\bstring\(.*\)\s*\+")


@dataclass
class Scope:
    """What the expressions of one graph can read."""

    names: Names
    params: dict[str, Json]
    """The values of the parameters that are static."""
    paths: Set[Address] = frozenset()
    """The addresses that may hold artifacts."""
    unknown: Set[str] = frozenset()
    """The parameters that get their values only at run time."""
    guarded: bool = False
    """Whether a condition may skip these expressions. If so, one that would fail is not a
    problem."""
    respelled: Mapping[Address, Place] = field(default_factory=dict)
    """For each address that may hold a number which loses its spelling, where that number is
    written. See `numbers.py`."""

    def extended(self, names: Names, paths: Collection[Address] = ()) -> "Scope":
        """A scope with more names, which are merged with existing ones under the same root."""
        merged = {
            root: None if below is None else {**(self.names.get(root) or {}), **below}
            for root, below in names.items()
        }
        return replace(
            self,
            names={**self.names, **merged},
            paths={*self.paths, *paths} if paths else self.paths,
        )

    def with_spellings(self, values: Mapping[Address, Place | None]) -> "Scope":
        """A scope that knows where the values, or the items, at these addresses are written.

        It refuses the numbers among them that look like versions or ids, and records in `respelled`
        those that could lose their spelling later.
        """
        found = {
            known: number
            for known, number in self.respelled.items()
            if not any(known[: len(address)] == address for address in values)
        }
        for address, place in values.items():
            for keys, each in numbers.scalars(place) if place else ():
                if numbers.respelled(each):
                    numbers.check_spelling(each)
                    found[(*address, *keys)] = each
                elif self.respelled and OPEN in (text := each.text() or ""):
                    # An invalid expression is reported when its own field is read.
                    with suppress(Invalid):
                        for below, number in self._respelled_in(self.text(text)):
                            found[(*address, *keys, *below)] = number
        return replace(self, respelled=found)

    def parse(self, text: str) -> Iterator[tuple[str, Term]]:
        """Split `text` into literal pieces and expressions. Yields each one's source and term."""
        position = 0
        while (start := text.find(OPEN, position)) >= 0:
            if start > position:
                yield text[position:start], text[position:start]
            end = _find_closing_braces(text, start + len(OPEN))
            source, position = text[start + len(OPEN) : end].strip(), end + 2
            term = parse_expression(source, self.names)
            if self._is_static(term) and not self.guarded:
                self._check_evaluates(term)
            self._check_interpolation(
                term, numbers.is_in_word(text[:start], text[position:]), source
            )
            yield source, term
        if position < len(text) or not text:
            yield text[position:], text[position:]

    def check_static(self, place: Place, term: Term) -> None:
        """Report a term that is known at submission, and cannot be evaluated."""
        if self._is_static(term) and not self.guarded:
            place.try_compute(lambda: self._check_evaluates(term))

    def _check_evaluates(self, term: Term) -> None:
        """Report an expression that must fail at submission, and not in the run."""
        allowed = budget.optional()
        try:
            with allowed:
                evaluate(term, {"params": self.params})
        except budget.OverBudget:
            if allowed.was_full:  # Otherwise the compilation ran out, and the term may be fine.
                raise

    def text(self, text: str) -> Term:
        """The term for text with expressions in it. An expression on its own keeps its type."""
        return _joined([term for _, term in self.parse(text)])

    def read_static(self, place: Place, read: Callable[[str], T]) -> T | None:
        """Evaluate a field that must be static, and convert its text with `read`.

        Returns None if the field, or a parameter that it reads, has a problem.
        """

        def resolve(text: str) -> T | None:
            term = self.text(text)
            if any(address[0] != "params" for address in addresses(term)):
                raise Invalid("only `params` can be read here", "Use one, or a plain value.")
            if any(address[1:2] and address[1] in self.unknown for address in addresses(term)):
                raise Invalid(
                    "this needs a value that is known at submission", "Use a plain value."
                )
            value = evaluate(term, {"params": self.params}) if self._is_static(term) else ABSENT
            return None if value is ABSENT else read(to_text(value))

        return place.read(resolve)

    def structure(self, place: Place) -> Term:
        """The term for any YAML value with expressions in it. It is absent if any expression is."""
        if place.is_list:
            return _constant_folded("list", [self._member(item) for item in place.items()])
        if place.is_mapping:
            entries = place.entries().items()
            return _constant_folded(
                "map", [t for key, item in entries for t in (key, self._member(item))]
            )
        if not isinstance(value := place.value(), str):
            return Constant(value=place.try_compute(lambda: check_json(value)))
        return place.read(self.text) or ""

    def static_value(self, term: Term) -> Json:
        """The term's value if it is static, and otherwise ABSENT."""
        with suppress(Invalid):
            return evaluate(term, {"params": self.params}) if self._is_static(term) else ABSENT
        return ABSENT

    def reads_path(self, term: Term) -> bool:
        return any(address in self.paths for address in addresses(term))

    def _member(self, place: Place) -> Term:
        numbers.check_spelling(place)
        return self.structure(place)

    def _respelled_in(self, term: Term) -> Iterator[tuple[Address, Place]]:
        """The numbers that `term` may give, each with the keys that lead to it in that value."""
        reads = [term.address + term.keys] if isinstance(term, Read) else []
        for read in term.reads if isinstance(term, Cel) else reads:
            for address, number in self.respelled.items():
                if address[: len(read)] == read:
                    yield address[len(read) :], number

    def _check_interpolation(self, term: Term, is_in_word: bool, source: str) -> None:
        """Refuse a number that loses its spelling when `term` makes it part of a longer word."""
        if not (is_in_word or _CONCATENATES.search(source)):
            return
        for keys, number in self._respelled_in(term):
            if not keys or (isinstance(term, Cel) and keys[-1] in source):
                written, shown = number.text() or "", numbers.respelled(number) or ""
                number.problem(
                    numbers.ambiguity(written, shown), numbers.how_to_write(written, shown)
                )

    def _is_static(self, term: Term) -> bool:
        return all(
            address[0] == "params"
            and (address[1] in self.params if address[1:] else not self.unknown)
            for address in addresses(term)
        )


@dataclass
class NodeInputs:
    """Collects the expressions in a task's body as inputs of its node, each named by its source."""

    scope: Scope
    terms: dict[str, Term] = field(default_factory=dict)

    def text_at(self, place: Place) -> Term:
        """The term for a scalar of the body, in which each expression is a read of its input."""
        parts: list[Term] = []
        for source, term in place.read(lambda text: list(self.scope.parse(text))) or []:
            if not isinstance(term, str):
                self.terms[source] = term
                term = Read(address=("inputs", source))
            elif "\0" in term:
                place.problem("a NUL character cannot be passed to a program", "Remove it.")
            parts.append(term)
        return _joined(parts) if parts else Read(address=("invalid",))

    @property
    def artifacts(self) -> list[str]:
        """The inputs that may hold artifacts."""
        return [name for name, term in self.terms.items() if self.scope.reads_path(term)]


def _constant_folded(function: str, arguments: list[Term]) -> Term:
    term = apply(function, *arguments)
    if all(isinstance(argument, str | Constant) for argument in arguments):
        with suppress(budget.OverBudget):  # The run evaluates it instead.
            return Constant(value=evaluate(term, {}))
    return term


def _joined(parts: list[Term]) -> Term:
    return parts[0] if len(parts) == 1 else Join(parts=parts)


def _find_closing_braces(text: str, position: int) -> int:
    """The position of the `}}` that ends an expression, skipping strings and map literals."""
    depth = 0
    while piece := _PIECE.search(text, position):
        position = piece.end()
        if piece[0] == "}}" and depth == 0:
            return piece.start()
        if piece[0] in ("}}", "}") and depth:
            depth, position = depth - 1, piece.start() + 1
        elif piece[0] == "{":
            depth += 1
    raise Invalid("${{ is not closed", "End it with }}. For the text itself, write ${{ '${{' }}.")

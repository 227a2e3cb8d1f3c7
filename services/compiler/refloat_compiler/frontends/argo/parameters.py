"""Reads a workflow's own arguments, whose values may refer to each other."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Final

from refloat.common.problems import Invalid
from refloat.documents.fields import Place
from refloat.plan.terms import ABSENT, FirstOf, Term, children
from refloat_compiler.frontends.argo.arguments import Arguments, read_arguments
from refloat_compiler.frontends.argo.scope import Scope, joined
from refloat_compiler.frontends.common.context import CompileContext

_VARIABLE: Final = re.compile(r"(\{\{\s*workflow\.[^{}]*\}\})")
_MAX_CHAIN: Final = 12
_MAX_TERMS: Final = 500


class ParameterReader:
    """Reads each argument when it is first needed, so their order in the file does not matter."""

    def __init__(
        self,
        places: Mapping[str, Place],
        given: Mapping[str, Term],
        scope: Scope,
        context: CompileContext,
        *,
        is_run: bool,
    ) -> None:
        """`is_run` says that the workflow is the whole run, so that every given value is static."""
        self._places, self._given, self._context = places, given, context
        self._is_run = is_run
        self._arguments = Arguments()
        self._reading: list[str] = []
        names = (name for name in places if name.startswith("parameters."))
        self._scope = scope.extended(
            {f"workflow.{name}": partial(self._named, name) for name in names}
        )

    def read(self) -> Arguments:
        for name in self._places:
            self._read(name)
        terms = self._arguments.terms
        return Arguments({n: terms[n] for n in self._places if n in terms}, self._arguments.raw)

    def _named(self, name: str) -> Term:
        if name in self._reading:
            raise Invalid(f"the value of {name} depends on itself", "Give it a plain value.")
        if len(self._reading) < _MAX_CHAIN:
            self._read(name)
        if (term := self._arguments.terms.get(name)) is None or _is_large(term):
            raise Invalid(
                f"{name} has no value, or is made of too many others", "Give it a plain value."
            )
        return term

    def _read(self, name: str) -> None:
        if name in self._arguments.terms:
            return
        self._reading.append(name)
        place, given = self._places[name], self._given.get(name)
        value = self._scope.static_value(given) if given and self._is_run else ABSENT
        if isinstance(value, str):
            filled = _VARIABLE.search(value) and place.try_compute(
                lambda: self._with_variables(value)
            )
            self._arguments.terms[name] = filled or given or ""
        else:
            own = read_arguments({name: place}, self._scope, self._context)
            self._arguments.raw |= own.raw
            if name in own.terms and given and not self._is_run:
                self._arguments.terms[name] = FirstOf(options=[given, own.terms[name]])
            elif (term := own.terms.get(name, given)) is not None:
                self._arguments.terms[name] = term
        self._reading.pop()

    def _with_variables(self, value: str) -> Term:
        """Fill in the workflow's variables in a given value, such as `runs/{{workflow.uid}}`.

        Argo does the same for the values of `-p`.
        """
        pieces = enumerate(_VARIABLE.split(value))
        return joined([self._scope.text(piece) if n % 2 else piece for n, piece in pieces if piece])


def _is_large(term: Term) -> bool:
    """Whether a term is too large. Values that each name the next one twice grow exponentially."""
    found = [term]
    for each in found:
        found += children(each)
        if len(found) > _MAX_TERMS:
            return True
    return False

"""Reads a `when`, of a task or of a trigger."""

from refloat.common.problems import quote
from refloat.documents.fields import Place
from refloat.plan.terms import ABSENT, Constant, Join, Term
from refloat_compiler.frontends.native.scope import OPEN, Scope


def read_condition(place: Place, scope: Scope) -> Term:
    """It may be written with or without `${{ }}` around it."""

    def read(text: str) -> Term:
        if text.lower() in ("true", "false", "yes", "no"):
            return Constant(value=text.lower() in ("true", "yes"))
        return scope.text(text.strip() if OPEN in text else f"{OPEN} {text} }}}}")

    term = place.read(read) or Constant(value=True)
    if isinstance(term, Join):
        place.problem(
            "this gives text, not true or false", "Put the whole condition inside one ${{ }}."
        )
    elif not isinstance(value := scope.static_value(term), bool) and value is not ABSENT:
        place.problem(f"this gives {quote(value)}, not true or false", "Compare it with something.")
    return term

"""Turns the conditions of `dsl.If` and `dsl.Condition` into terms.

A condition looks like CEL, but the SDK writes a loop item's field as text even when it is a number,
and in CEL text never equals a number. So the comparisons that the SDK writes, joined by `&&`, are
parsed here and use the plan's `compare` function. Any other condition was written by hand, and is
evaluated as CEL.
"""

import json
import re
from collections.abc import Mapping
from typing import Final

from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import check_json
from refloat.expressions import cel
from refloat.plan.terms import Constant, Convert, IfPresent, MapOf, Term, apply

_OPERAND: Final = (
    r"""(?:(?:int|double)\()*"""
    r"""(?:inputs\.parameter_values\['[^']*'\]|'[^']*'|"(?:[^"\\]|\\.)*"|[-+\w.]+)\)*?"""
)
_COMPARISON: Final = re.compile(
    rf"\s*(!\()?\s*({_OPERAND})\s*(==|!=|<=|>=|<|>)\s*({_OPERAND})\s*(?(1)\))\s*(&&(?=.)|$)"
)
_FIX: Final = "Compare values of the same type: a number with a number, and text with text."


def read_condition(text: str, inputs: Mapping[str, Term]) -> Term:
    terms: list[Term] = []
    position = 0
    while position < len(text):
        if (found := _COMPARISON.match(text, position)) is None:
            return _as_cel(text, inputs)
        term = apply("compare", _operand(found[2], inputs), found[3], _operand(found[4], inputs))
        terms.append(apply("not", term) if found[1] else term)
        position = found.end()
    return apply("all", *terms)


def _operand(text: str, inputs: Mapping[str, Term]) -> Term:
    if cast := re.fullmatch(r"(?s)(int|double)\((.*)\)", text):
        return apply("int" if cast[1] == "int" else "float", _operand(cast[2], inputs))
    if read := re.fullmatch(r"inputs\.parameter_values\['([^']*)'\]", text):
        if (term := inputs.get(read[1])) is None:
            raise Invalid(
                f"the task has no input {quote(read[1])}", suggest(read[1], inputs, "inputs")
            )
        return IfPresent(test=term, then=term, otherwise=Constant(value=None))
    if text.startswith("'"):
        return text[1:-1]
    try:
        return Constant(
            value=check_json(json.loads(text.lower() if text in ("True", "False") else text))
        )
    except ValueError:
        raise Invalid(f"{quote(text)} in the condition is not a value", _FIX) from None


def _as_cel(text: str, inputs: Mapping[str, Term]) -> Term:
    try:
        cel.parse(text)
    except Invalid as error:
        raise Invalid(error.message, _FIX) from None
    values = MapOf(
        entries={"parameter_values": Convert(term=MapOf(entries=dict(inputs)), to="whole")}
    )
    return apply("cel", text, MapOf(entries={"inputs": values}))

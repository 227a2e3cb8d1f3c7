"""Corrects two faults in the CEL library's macros, by rewriting the text of an expression.

First, the library iterates over a map's keys in an order that changes from one evaluation to the
next. So `m.map(k, …)` becomes `m.refloat_in_order().map(k, …)`, and `filter` likewise.

Second, the library ends `exists` and `all` at the first element whose condition gives an error. The
CEL specification says that an element which decides the answer wins over errors from other
elements. So `items.exists(x, CONDITION)` becomes, with N as a number for this use of the macro:

    items.exists(x, (refloat_hold(CONDITION) || true) && refloat_release(N, true))
        .refloat_conclude(N, true).refloat_answer

`refloat_hold` saves the condition's value. If the condition gives an error, nothing is saved, and
`|| true` absorbs the error. `refloat_release` returns the saved value, or else records the error
and lets the iteration go on. `refloat_conclude` returns a map with the answer. It leaves the answer
out if there was an error and no element decided, so that reading the key fails.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Final

from refloat.common.model import Json

STRING: Final = (
    r"""[rR](?:"[^"\n]*"|'[^'\n]*')|"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}"""
    r"""|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
)
"""A regular expression for a string literal in CEL: raw, in triple quotes, or plain."""
ANSWER_KEY: Final = "refloat_answer"
"""The key under which `refloat_conclude` returns the answer, if there is one."""
_TOKEN: Final = re.compile(
    rf"{STRING}|//[^\n]*|\.\s*(?P<macro>all|exists|map|filter)\s*\(\s*\w+\s*,|\w+|[\s\S]"
)


@lru_cache(maxsize=4096)
def rewrite(source: str, *, absorb_errors: bool) -> str:
    """Return `source` with `map` and `filter` corrected.

    With `absorb_errors`, `exists` and `all` are corrected too.
    """
    pieces: list[str] = []
    closings: list[str] = []  # For each open bracket, the text that replaces its `)`.
    for number, token in enumerate(_TOKEN.finditer(source)):
        piece, macro = token[0], token["macro"]
        if macro in ("all", "exists") and absorb_errors:
            # One element for which the condition has this value decides the whole answer.
            deciding = "true" if macro == "exists" else "false"
            piece += "(refloat_hold("
            closings.append(
                f"\n) || true) && refloat_release({number}, {deciding}))"
                f".refloat_conclude({number}, {deciding}).{ANSWER_KEY}"
            )
        elif macro or piece == "(":
            piece = f".refloat_in_order(){piece}" if macro in ("map", "filter") else piece
            closings.append(")")
        elif piece == ")" and closings:
            piece = closings.pop()
        pieces.append(piece)
    return "".join(pieces)


def functions() -> dict[str, Callable[..., Json]]:
    """Return the functions that a rewritten expression calls.

    They share state, so each evaluation needs a set of its own.
    """
    held: list[Json] = []
    macros_with_errors: set[int] = set()

    def hold(value: Json) -> bool:
        held.append(value)
        return True

    def release(macro: int, deciding: bool) -> bool:
        if held and isinstance(value := held.pop(), bool):
            return value
        macros_with_errors.add(macro)
        return not deciding

    def conclude(answer: bool, macro: int, deciding: bool) -> dict[str, bool]:
        is_known = answer == deciding or macro not in macros_with_errors
        macros_with_errors.discard(macro)
        return {ANSWER_KEY: answer} if is_known else {}

    return {
        "refloat_hold": hold,
        "refloat_release": release,
        "refloat_conclude": conclude,
        "refloat_in_order": lambda items: sorted(items) if isinstance(items, dict) else items,
    }

"""Mends the CEL library's macros, by rewriting an expression to call the functions below.

The library ends `exists` and `all` at the first element that gives an error, whereas in the
specification an element that decides the answer wins over errors. It also goes through a map's keys
in an order that changes from one evaluation to the next.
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
ANSWER_KEY: Final = "refloat_answer"
"""The key that is missing if no element decided the answer, and one gave an error."""
_TOKEN: Final = re.compile(
    rf"{STRING}|//[^\n]*|\.\s*(?P<macro>all|exists|map|filter)\s*\(\s*\w+\s*,|\w+|[\s\S]"
)


@lru_cache(maxsize=4096)
def rewrite(source: str, *, absorb_errors: bool) -> str:
    """`source` with maps gone through in order, and `exists` and `all` going on after an error."""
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
    """What a rewritten expression calls. They keep state, so each evaluation needs its own."""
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

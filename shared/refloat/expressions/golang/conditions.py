"""Argo's `when`, which is written in govaluate.

Argo pastes the values into the condition and then parses it, so a value may bring quotes or
operators of its own. That reading comes first here too. Where it fails, as it does for the value
`a b` or `1e-3`, the condition is read again with each value as one word.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.common.regex import occurs
from refloat.expressions import jsonpath
from refloat.expressions.golang.expr import equal
from refloat.expressions.golang.printing import printed

_HOLE: Final = "\ud800"
"""Stands for a value. It is not valid Unicode, so no source holds it."""
_STRING: Final = r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\[(?:[^\]\\]|\\.)*\])"""
_SIGN: Final = r"(?P<sign>\*\*|\?\?|[=!<>]=|[=!]~|&&|\|\||\S)"
_PASTED: Final = re.compile(
    rf"{_STRING}|(?P<word>0x[0-9a-fA-F]+|[0-9.]+|[^\W\d_][\w.]*)|{_SIGN}", re.DOTALL
)
_LETTER: Final = rf"[\w.{_HOLE}]"
_WORDS: Final = re.compile(
    rf"{_STRING}|(?P<word>[A-Za-z_](?:{_LETTER}|-(?={_LETTER}))*|[0-9.]+[eE][-+][0-9]+|{_LETTER}+)"
    rf"|{_SIGN}",
    re.DOTALL,
)
_NUMBER: Final = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_POWER: Final = {
    "?": 1, ":": 1, "??": 1, "||": 2, "&&": 3,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "=~", "!~", "in", "IN"), 4),
    "+": 5, "-": 5, "*": 6, "/": 6, "%": 6, "**": 7,
}  # fmt: skip
_ARITHMETIC: Final[dict[str, Callable[[float, float], float]]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "%": math.fmod, "**": math.pow,
}  # fmt: skip
_DATE: Final = re.compile(
    r"\d{4}-\d\d-\d\d( \d\d:\d\d(:\d\d([-+]\d\d:\d\d)?)?|T\d\d[0-9:.]*(Z|[-+]\d\d:?\d\d))?"
)
_MOST_TOKENS: Final = 10_000


class _NoValue(Exception):
    """The condition depends on a value that no step has produced."""


def check(pieces: list[str]) -> None:
    """Raises Invalid unless these pieces, with a value between each two, are a condition."""
    _Reader(_HOLE.join(pieces), _WORDS, [""] * len(pieces)).whole(live=False)


def holds(pieces: list[str], *values: str | None) -> bool | None:
    """Whether the condition holds, or None if that depends on a value that is None."""
    if None not in values:
        pasted = "".join(f"{a}{b}" for a, b in zip(pieces, [*values, ""], strict=True))
        with suppress(Invalid):
            return _truth(_Reader(pasted, _PASTED, []).whole(live=True))
    with suppress(_NoValue):
        return _truth(_Reader(_HOLE.join(pieces), _WORDS, list(values)).whole(live=True))
    return None


class _Reader:
    """Evaluates as it reads. A part that is not `live` is only read, as after `false &&`."""

    def __init__(self, source: str, token: re.Pattern[str], values: list[str | None]) -> None:
        self._source, self._values, self._depth = source, values[::-1], 0
        self._tokens: list[tuple[str, str]] = []
        for found in token.finditer(source):
            self._tokens.append((found.lastgroup or "", found[0]))
            if len(self._tokens) > _MOST_TOKENS or found[0] in ("'", '"', "["):
                raise self._unreadable("it is too long, or a quote or a bracket is not closed")
        self._tokens.reverse()

    def whole(self, *, live: bool) -> Json:
        value = self._binary(0, live)
        if self._tokens:
            raise self._unexpected()
        return value

    def _binary(self, floor: int, live: bool) -> Json:
        left = self._operand(live)
        while self._tokens and (power := _POWER.get(sign := self._tokens[-1][1], 0)) > floor:
            self._tokens.pop()
            needed = live and _needs_right(sign, left)
            right = self._binary(power, needed)
            if needed:
                left = _operate(sign, left, right)
            elif sign == "?":
                left = None
        return left

    def _operand(self, live: bool) -> Json:
        self._depth += 1
        if self._depth > limits.EXPRESSION_NESTING:
            raise self._unreadable("it is nested too deeply")
        if self._take("!"):
            value = self._operand(live)
            value = live and not _truth(value)
        elif self._take("-"):
            value = self._operand(live)
            value = live and _operate("-", 0.0, value)
        elif self._take("("):
            listed = [self._binary(0, live)]
            while self._take(","):
                listed.append(self._binary(0, live))
            if not self._take(")"):
                raise self._unexpected()
            value = listed if listed[1:] else listed[0]
        else:
            value = self._literal(live)
        self._depth -= 1
        return value

    def _literal(self, live: bool) -> Json:
        if not self._tokens or self._tokens[-1][0] == "sign":
            raise self._unexpected()
        kind, written = self._tokens.pop()
        text = re.sub(r"(?s)\\(.)", r"\1", written[1:-1]) if kind == "string" else written
        values = [self._values.pop() for _ in range(text.count(_HOLE))]
        if not live:
            return None
        if None in values:
            raise _NoValue
        text = re.sub(_HOLE, lambda _: values.pop(0) or "", text)
        if kind == "word":
            return _word(text.strip())
        return text if written.startswith("[") else _time_or_text(text)

    def _take(self, sign: str) -> bool:
        return self._tokens[-1:] == [("sign", sign)] and bool(self._tokens.pop())

    def _unexpected(self) -> Invalid:
        if not self._tokens:
            return self._unreadable("it ends too soon")
        return self._unreadable(f"{_shown(self._tokens[-1][1])} is not expected")

    def _unreadable(self, why: str) -> Invalid:
        fix = "Check its quotes and brackets. Join its parts with && and ||."
        return Invalid(f"cannot read {_shown(self._source)}: {why}", fix)


def _shown(text: str) -> str:
    return quote(text.replace(_HOLE, "{{…}}"))


def _word(text: str) -> Json:
    """Any word but `true` and `false` is text, and so is `True`."""
    if re.fullmatch("0x[0-9a-fA-F]{1,16}", text):
        return float(int(text, 16))
    if _NUMBER.fullmatch(text):
        return float(text)
    return {"true": True, "false": False}.get(text, text)


def _time_or_text(text: str) -> Json:
    """Govaluate takes a date in quotes for its number of seconds since 1970."""
    with suppress(ValueError, OverflowError):
        if _DATE.fullmatch(text):
            moment = datetime.fromisoformat(text)
            return float(math.floor(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()))
    return text


def _truth(value: Json) -> bool:
    if not isinstance(value, bool):
        raise Invalid(f"{quote(value)} is not true or false", "Compare it with something.")
    return value


def _needs_right(sign: str, left: Json) -> bool:
    if sign in ("&&", "||", "?"):
        return _truth(left) != (sign == "||")
    return left is None or sign not in (":", "??")


def _operate(sign: str, left: Json, right: Json) -> Json:
    match sign:
        case "&&" | "||":
            return _truth(right)
        case "?" | ":" | "??":
            return right
        case "==" | "!=":
            return equal(left, right) == (sign == "==")
        case "in" | "IN":
            listed = right if isinstance(right, list) else [right]
            return any(equal(left, each) for each in listed)
        case "=~" | "!~":
            return occurs(printed(right), printed(left)) == (sign == "=~")
        case "+" if isinstance(left, str) or isinstance(right, str):
            return printed(left) + printed(right)
    if isinstance(left, str) and isinstance(right, str) and sign in jsonpath.COMPARISONS:
        return jsonpath.COMPARISONS[sign](left, right)
    # Argo fails on a number in quotes here. Its meaning is plain, so it is read as a number.
    numbers = [_word(each) if isinstance(each, str) else each for each in (left, right)]
    with suppress(ArithmeticError, ValueError):
        if all(isinstance(each, float) for each in numbers):
            return (_ARITHMETIC | jsonpath.COMPARISONS)[sign](*numbers)
    raise Invalid(f"cannot work out {quote(left)} {sign} {quote(right)}")


OPERATORS: Final[dict[str, Callable[..., Json]]] = {"when": holds}

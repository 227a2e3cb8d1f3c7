"""Evaluates Argo's `when` conditions, which are written in the language of the library govaluate.

Argo pastes the values of the placeholders into the condition's text, and only then parses it. A
value may therefore bring quotes or operators of its own, and the condition cannot be parsed at
compile time. A plan holds it as `pieces`, the text around the placeholders: `{{a}} == {{b}}` is
`["", " == ", ""]`.

Refloat first parses the pasted text, as Argo does. That fails for some values, such as `a b` or
`1e-3`. The condition is then parsed again leniently, with each value as one word.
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

_PLACEHOLDER: Final = "\ud800"
"""Marks where a value belongs. It is a lone surrogate, which no valid source can contain."""
_STRING: Final = r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\[(?:[^\]\\]|\\.)*\])"""
_SYMBOL: Final = r"(?P<symbol>\*\*|\?\?|[=!<>]=|[=!]~|&&|\|\||\S)"
_GOVALUATE_TOKEN: Final = re.compile(
    rf"{_STRING}|(?P<word>0x[0-9a-fA-F]+|[0-9.]+|[^\W\d_][\w.]*)|{_SYMBOL}", re.DOTALL
)
_WORD_CHARACTER: Final = rf"[\w.{_PLACEHOLDER}]"
_LENIENT_TOKEN: Final = re.compile(
    rf"{_STRING}|(?P<word>[A-Za-z_](?:{_WORD_CHARACTER}|-(?={_WORD_CHARACTER}))*"
    rf"|[0-9.]+[eE][-+][0-9]+|{_WORD_CHARACTER}+)|{_SYMBOL}",
    re.DOTALL,
)
_NUMBER: Final = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_PRECEDENCE: Final = {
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
_MAX_TOKENS: Final = 10_000


class _NoValue(Exception):
    """The condition depends on a value that no node has produced."""


def check(pieces: list[str]) -> None:
    """Raise Invalid unless the pieces, with a value between each two, form a condition."""
    lenient = _Interpreter(_PLACEHOLDER.join(pieces), _LENIENT_TOKEN, [""] * len(pieces))
    lenient.run(evaluating=False)


def holds(pieces: list[str], *values: str | None) -> bool | None:
    """Whether the condition is true. The result is None if it depends on a value that is None."""
    if None not in values:
        pasted = "".join(f"{a}{b}" for a, b in zip(pieces, [*values, ""], strict=True))
        with suppress(Invalid):
            return require_bool(_Interpreter(pasted, _GOVALUATE_TOKEN, []).run(evaluating=True))
    with suppress(_NoValue):
        lenient = _Interpreter(_PLACEHOLDER.join(pieces), _LENIENT_TOKEN, list(values))
        return require_bool(lenient.run(evaluating=True))
    return None


class _Interpreter:
    """Parses a condition by precedence climbing, and evaluates it in the same pass.

    Where `evaluating` is false, only the syntax is checked. That is how the right side of
    `false && …` is skipped, and how `check` works without values.
    """

    def __init__(self, source: str, token: re.Pattern[str], values: list[str | None]) -> None:
        self._source = source
        self._depth = 0
        # The values and the (kind, text) tokens are stacks: the next one to read is the last.
        self._values = values[::-1]
        self._tokens: list[tuple[str, str]] = []
        for found in token.finditer(source):
            self._tokens.append((found.lastgroup or "", found[0]))
            if len(self._tokens) > _MAX_TOKENS or found[0] in ("'", '"', "["):
                raise self._unreadable("it is too long, or a quote or a bracket is not closed")
        self._tokens.reverse()

    def run(self, *, evaluating: bool) -> Json:
        value = self._binary(0, evaluating)
        if self._tokens:
            raise self._unexpected()
        return value

    def _binary(self, min_precedence: int, evaluating: bool) -> Json:
        """Parse an operand, and the operators after it that bind tighter than `min_precedence`."""
        left = self._operand(evaluating)
        while self._tokens:
            symbol = self._tokens[-1][1]
            precedence = _PRECEDENCE.get(symbol, 0)
            if precedence <= min_precedence:
                break
            self._tokens.pop()
            needed = evaluating and _needs_right(symbol, left)
            right = self._binary(precedence, needed)
            if needed:
                left = _apply_binary(symbol, left, right)
            elif symbol == "?":
                left = None  # A false `a ? b` gives null, which a following `: c` replaces.
        return left

    def _operand(self, evaluating: bool) -> Json:
        self._depth += 1
        if self._depth > limits.EXPRESSION_NESTING:
            raise self._unreadable("it is nested too deeply")
        if self._accept("!"):
            value = self._operand(evaluating)
            value = evaluating and not require_bool(value)
        elif self._accept("-"):
            value = self._operand(evaluating)
            value = evaluating and _apply_binary("-", 0.0, value)
        elif self._accept("("):
            listed = [self._binary(0, evaluating)]
            while self._accept(","):
                listed.append(self._binary(0, evaluating))
            if not self._accept(")"):
                raise self._unexpected()
            value = listed if len(listed) > 1 else listed[0]
        else:
            value = self._literal(evaluating)
        self._depth -= 1
        return value

    def _literal(self, evaluating: bool) -> Json:
        if not self._tokens or self._tokens[-1][0] == "symbol":
            raise self._unexpected()
        kind, written = self._tokens.pop()
        text = re.sub(r"(?s)\\(.)", r"\1", written[1:-1]) if kind == "string" else written
        values = [self._values.pop() for _ in range(text.count(_PLACEHOLDER))]
        if not evaluating:
            return None
        if None in values:
            raise _NoValue
        text = re.sub(_PLACEHOLDER, lambda _: values.pop(0) or "", text)
        if kind == "word":
            return _word_value(text.strip())
        return text if written.startswith("[") else _time_or_text(text)

    def _accept(self, symbol: str) -> bool:
        """Consume the next token if it is this symbol, and return whether it was."""
        if self._tokens[-1:] != [("symbol", symbol)]:
            return False
        self._tokens.pop()
        return True

    def _unexpected(self) -> Invalid:
        if not self._tokens:
            return self._unreadable("it ends too soon")
        return self._unreadable(f"{_quote_source(self._tokens[-1][1])} is not expected")

    def _unreadable(self, why: str) -> Invalid:
        fix = "Check its quotes and brackets. Join its parts with && and ||."
        return Invalid(f"cannot read {_quote_source(self._source)}: {why}", fix)


def _quote_source(text: str) -> str:
    return quote(text.replace(_PLACEHOLDER, "{{…}}"))


def _word_value(text: str) -> Json:
    """Return the value of an unquoted word: a number, `true`, `false`, or else text.

    Case matters, so `True` is text.
    """
    if re.fullmatch("0x[0-9a-fA-F]{1,16}", text):
        return float(int(text, 16))
    if _NUMBER.fullmatch(text):
        return float(text)
    return {"true": True, "false": False}.get(text, text)


def _time_or_text(text: str) -> Json:
    """Return the value of a quoted string. Govaluate turns a date into seconds since 1970."""
    with suppress(ValueError, OverflowError):
        if _DATE.fullmatch(text):
            moment = datetime.fromisoformat(text)
            return float(math.floor(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()))
    return text


def require_bool(value: Json) -> bool:
    if not isinstance(value, bool):
        raise Invalid(f"{quote(value)} is not true or false", "Compare it with something.")
    return value


def _needs_right(symbol: str, left: Json) -> bool:
    """Whether the right operand must be evaluated, or the left one short-circuits it."""
    if symbol in ("&&", "||", "?"):
        return require_bool(left) != (symbol == "||")
    return left is None or symbol not in (":", "??")


def _apply_binary(symbol: str, left: Json, right: Json) -> Json:
    match symbol:
        case "&&" | "||":
            return require_bool(right)
        case "?" | ":" | "??":
            return right
        case "==" | "!=":
            return equal(left, right) == (symbol == "==")
        case "in" | "IN":
            listed = right if isinstance(right, list) else [right]
            return any(equal(left, each) for each in listed)
        case "=~" | "!~":
            return occurs(printed(right), printed(left)) == (symbol == "=~")
        case "+" if isinstance(left, str) or isinstance(right, str):
            return printed(left) + printed(right)
    if isinstance(left, str) and isinstance(right, str) and symbol in jsonpath.COMPARISONS:
        return jsonpath.COMPARISONS[symbol](left, right)
    # Argo fails on `'3' > 2`. The intent is clear, so Refloat reads the quoted number as a number.
    numbers = [_word_value(each) if isinstance(each, str) else each for each in (left, right)]
    with suppress(ArithmeticError, ValueError):
        if all(isinstance(each, float) for each in numbers):
            return (_ARITHMETIC | jsonpath.COMPARISONS)[symbol](*numbers)
    raise Invalid(f"cannot work out {quote(left)} {symbol} {quote(right)}")


OPERATORS: Final[dict[str, Callable[..., Json]]] = {"when": holds}

"""Parses expr, the language that Argo evaluates inside `{{= }}`, into terms.

The parser is recursive descent, with precedence climbing for the binary operators. The size of an
expression is limited, because both parsing it and evaluating its term are recursive.
"""

import re
from collections.abc import Callable, Sequence
from typing import Final

from refloat.common import limits
from refloat.common.problems import Invalid, quote
from refloat.common.values import from_text
from refloat.plan.terms import (
    NOTHING,
    Apply,
    Constant,
    FirstOf,
    Term,
    apply,
    children,
    text_operator,
)
from refloat_compiler.frontends.argo.functions import (
    ELEMENT,
    WITH_CLOSURE,
    call,
    choose,
    negated,
    without_empty_fallback,
)

Resolve = Callable[[Sequence[str]], Term]
"""Gives the term for a variable, from the parts of its dotted name."""

_STRING: Final = r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)"""
_SIGN: Final = r"(?P<sign>\*\*|\.\.|\?\?|\?\.|[=!<>]=|[=!]~|&&|\|\||\S)"
_TOKEN: Final = re.compile(
    rf"{_STRING}|(?P<number>[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)|(?P<name>[A-Za-z_]\w*)|{_SIGN}"
)
_ESCAPE: Final = re.compile(
    r"""\\(?:[abfnrtv\\'"]|x[0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|[0-3][0-7]{2})"""
)
_ORDERINGS: Final = ("<", "<=", ">", ">=")
_PRECEDENCE: Final = {
    "||": 2, "or": 2, "&&": 3, "and": 3,
    **dict.fromkeys(("==", "!=", *_ORDERINGS, "=~", "!~", "in", "not"), 4),
    **dict.fromkeys(("matches", "contains", "startsWith", "endsWith"), 4),
    "..": 5, "+": 6, "-": 6, "*": 7, "/": 7, "%": 7, "**": 9, "??": 10,
}  # fmt: skip
_UNARY_PRECEDENCE: Final = 8
_MAX_HEIGHT: Final = 60
_MAX_OPERANDS: Final = 150
"""This counts the operands of the whole expression, so it bounds a long chain as well as
nesting."""
_NEGATABLE: Final = ("in", "matches", "contains", "startsWith", "endsWith")
_TRUE, _FALSE, _NULL = Constant(value=True), Constant(value=False), Constant(value=None)
_LITERALS: Final = {"true": _TRUE, "false": _FALSE, "nil": _NULL}


class Undefined(Invalid):
    """A variable does not exist. That is allowed on the left of `??`, which gives a default."""


def parse_expr(source: str, resolve: Resolve) -> Term:
    return _Parser(source, resolve).parse()


class _Parser:
    def __init__(self, source: str, resolve: Resolve) -> None:
        self._source, self._resolve = source, resolve
        self._operands = 0
        self._in_closure = False
        if len(source) > limits.EXPRESSION_CHARS:
            raise Invalid("the expression is too long", "Compute the value in a step.")
        # The tokens are kept in reverse, so that the next one can be popped from the end.
        self._tokens = [(m.lastgroup or "", m[0]) for m in _TOKEN.finditer(source)][::-1]

    def parse(self) -> Term:
        term = self._expression()
        if self._tokens:
            raise self._unexpected()
        if _height(term) > _MAX_HEIGHT:
            raise Invalid("the expression has too many operators", "Compute the value in a step.")
        return term

    def _expression(self) -> Term:
        term = self._binary(0)
        while self._take("|"):
            name = ".".join(self._path(self._name()))
            self._expect("(")
            term = self._call(name, [term])
        if not self._take("?"):
            return term
        then = self._expression()
        self._expect(":")
        return choose(term, then, self._expression())

    def _binary(self, floor: int) -> Term:
        """Parse operands joined by operators whose precedence is above `floor`."""
        self._operands += 1
        if self._operands > _MAX_OPERANDS:
            raise Invalid("the expression has too many operators", "Compute the value in a step.")
        left = self._unary()
        compared: Term | None = None  # The right side of the comparison just before, if any.
        while (precedence := _PRECEDENCE.get(sign := self._next, 0)) > floor:
            self._tokens.pop()
            negate = sign == "not"
            if negate:
                sign = self._next if self._next in _NEGATABLE else "in"
                self._expect(sign)
            if sign == "..":
                self._refuse_in_closure("a range")
            # `**` alone groups to the right, so its right side may hold another `**`.
            right = self._binary(precedence - 1 if sign == "**" else precedence)
            if compared is not None and sign in _ORDERINGS:  # `a < b < c` compares b with c.
                left = _combine("&&", left, _combine(sign, compared, right))
            else:
                left = _combine(sign, left, right)
            compared = right if sign in _ORDERINGS else None
            left = negated(left) if negate else left
        return left

    def _unary(self) -> Term:
        if self._take("!") or self._take("not"):
            return negated(self._binary(_UNARY_PRECEDENCE))
        if self._take("-"):
            return text_operator("-", Constant(value=0), self._binary(_UNARY_PRECEDENCE))
        term = self._atom()
        for _ in range(20):
            if (key := self._key()) is not None:
                term = text_operator("member", term, key)
            elif self._take("["):
                term = self._index(term)
        return term

    def _atom(self) -> Term:
        if self._take("("):
            values = self._until(")")
            return values[0] if len(values) == 1 else apply("list", *values)
        if self._take("["):
            return apply("list", *self._until("]"))
        if self._take("{"):
            return self._map()
        if self._in_closure and (self._take("#") or self._next == "."):
            return ELEMENT
        if not self._tokens or self._tokens[-1][0] == "sign":
            raise self._unexpected()
        kind, word = self._tokens.pop()
        if kind == "string":
            return _unquoted(word)
        if kind == "number":
            return Constant(value=from_text(word, "int" if word.isdigit() else "float"))
        if word in _LITERALS:
            return _LITERALS[word]
        path = self._path(word)
        if self._take("("):
            return self._call(".".join(path), [])
        try:
            return self._resolve(path)
        except Undefined:
            if self._next != "??":
                raise
            return NOTHING

    def _name(self) -> str:
        if not self._tokens or self._tokens[-1][0] == "sign":
            raise self._unexpected()
        kind, word = self._tokens.pop()
        return _unquoted(word) if kind == "string" else word

    def _path(self, first: str) -> list[str]:
        path = [first]
        while (key := self._key()) is not None:
            path.append(key)
        return path

    def _map(self) -> Term:
        flat: list[Term] = []
        while not self._take("}"):
            if flat:
                self._expect(",")
            flat.append(self._name())
            self._expect(":")
            flat.append(self._expression())
        return apply("map", *flat)

    def _call(self, name: str, piped: list[Term]) -> Term:
        if name in (*WITH_CLOSURE, "sprig.until"):
            self._refuse_in_closure(name)
        if name not in WITH_CLOSURE:
            return call(name, piped + self._until(")"))
        arguments = piped or [self._expression()]
        if piped or self._take(","):
            # A closure's braces are optional. A brace with a colon after its first key opens a map
            # instead.
            braces = self._tokens[-3:-2] != [("sign", ":")] and self._take("{")
            self._in_closure = True
            arguments.append(self._expression())
            self._in_closure = False
            if braces:
                self._expect("}")
        self._expect(")")
        return call(name, arguments)

    def _refuse_in_closure(self, what: str) -> None:
        """Refuse a loop in a closure, because nested loops would multiply the scheduler's work."""
        if self._in_closure:
            raise Invalid(f"{what} is not supported in a closure", "Compute the value in a step.")

    def _key(self) -> str | None:
        """Consume `.key`, `?.key` or `['key']` if one comes next, and return the key."""
        ahead = self._tokens[:-4:-1]
        if self._next in (".", "?.") and ahead[1:] and ahead[1][0] == "name":
            del self._tokens[-2:]
            return ahead[1][1]
        if self._next == "[" and ahead[2:] == [("sign", "]")] and ahead[1][0] == "string":
            del self._tokens[-3:]
            return _unquoted(ahead[1][1])
        return None

    def _index(self, term: Term) -> Term:
        start = _NULL if self._next == ":" else self._expression()
        if self._take(":"):
            term = text_operator(
                "expr.slice", term, start, _NULL if self._next == "]" else self._expression()
            )
        else:
            term = text_operator("member", term, start)
        self._expect("]")
        return term

    def _until(self, closing: str) -> list[Term]:
        """Parse expressions with commas between them, up to and including `closing`."""
        values: list[Term] = []
        while not self._take(closing):
            if values:
                self._expect(",")
            values.append(self._expression())
        return values

    @property
    def _next(self) -> str:
        return self._tokens[-1][1] if self._tokens else ""

    def _take(self, word: str) -> bool:
        return self._next == word and bool(self._tokens.pop())

    def _expect(self, word: str) -> None:
        if not self._take(word):
            raise self._unexpected()

    def _unexpected(self) -> Invalid:
        what = f"{quote(self._next)} is not expected" if self._tokens else "it ends too soon"
        fix = "Check its quotes and brackets. `let` and `if` are not supported."
        return Invalid(f"cannot read {quote(self._source)}: {what}", fix)


def _combine(sign: str, left: Term, right: Term) -> Term:
    match sign:
        case "??":
            return FirstOf(options=[_lenient(left), right])
        case "&&" | "and":
            return choose(left, text_operator("truth", right), _FALSE)
        case "||" | "or":
            return choose(left, _TRUE, text_operator("truth", right))
        case "==" | "in" | "%":
            return text_operator(f"expr.{sign}", left, right)
        case "!=":
            return negated(text_operator("expr.==", left, right))
        case "<" | "<=" | ">" | ">=":
            return apply("compare", left, sign, right)
        case "=~":
            return text_operator("matches", left, right)
        case "!~":
            return negated(text_operator("matches", left, right))
    return text_operator(sign, left, right)


def _lenient(term: Term) -> Term:
    """Rewrite the left side of `??` so that a missing key gives null, and not an error."""
    if isinstance(term, Apply) and term.function == "loosely.loop.field":
        return text_operator(
            "get", text_operator("loop.value", term.arguments[0]), term.arguments[1]
        )
    if isinstance(term, Apply) and term.function == "loosely.member":
        return text_operator("get", _lenient(term.arguments[0]), term.arguments[1])
    return without_empty_fallback(term)


def _unquoted(word: str) -> str:
    if word[0] == "`":
        return word[1:-1]
    return _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), word[1:-1])


def _height(term: Term) -> int:
    level, height = [term], 0
    while level := [child for each in level for child in children(each)]:
        height += 1
    return height

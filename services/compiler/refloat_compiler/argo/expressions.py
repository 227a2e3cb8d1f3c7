"""Argo's two expression languages, as terms: expr inside `{{= }}`, and govaluate in `when`."""

import re
from collections.abc import Callable, Sequence
from typing import Final

from refloat import limits
from refloat.problems import Invalid, quote, suggest
from refloat.terms import Constant, FirstOf, IfPresent, Join, Term, apply, children, loosely
from refloat.values import from_text

Resolve = Callable[[Sequence[str]], Term]

HOLE: Final = "\ud800"
"""Stands in a condition for a placeholder. It is not valid Unicode, so no source holds it."""
_STRING: Final = r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)"""
_SIGN: Final = r"(?P<sign>\*\*|\?\?|\?\.|[=!<>]=|[=!]~|&&|\|\||\S)"
_EXPR: Final = re.compile(
    rf"{_STRING}|(?P<number>[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)|(?P<name>[A-Za-z_]\w*)|{_SIGN}"
)
_WORD: Final = rf"[\w.{HOLE}]"
_WHEN: Final = re.compile(
    rf"{_STRING}|(?P<name>[A-Za-z_](?:{_WORD}|-(?={_WORD}))*|{_WORD}+)|{_SIGN}"
)
_POWER: Final = {
    "??": 1, "||": 2, "or": 2, "&&": 3, "and": 3,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "=~", "!~", "in", "IN", "not"), 4),
    **dict.fromkeys(("matches", "contains", "startsWith", "endsWith"), 4),
    "+": 5, "-": 5, "*": 6, "/": 6, "%": 6, "**": 8,
}  # fmt: skip
_UNARY: Final = 7
_OWN: Final = """
    int float toJson jsonpath len upper lower trim trimPrefix trimSuffix replace split join
    toBase64 fromBase64 abs ceil floor round min max sum keys first last
"""
_FUNCTIONS: Final = {name: name for name in _OWN.split()} | {
    "asInt": "int", "asFloat": "float", "string": "text", "toJSON": "toJson",
    "fromJSON": "fromJson", "hasPrefix": "startsWith", "hasSuffix": "endsWith",
}  # fmt: skip
# In sprig, what a function works on comes last.
_SAME_IN_SPRIG: Final = """
    int upper lower title trim trimPrefix trimSuffix trunc replace join default quote contains
    toJson fromJson regexFind first last ceil floor min max
"""
_SPRIG: Final = {name: name for name in _SAME_IN_SPRIG.split()} | {
    "atoi": "int", "int64": "int", "float64": "float", "toString": "text", "splitList": "split",
    "hasPrefix": "startsWith", "hasSuffix": "endsWith", "b64enc": "toBase64",
    "b64dec": "fromBase64", "sha256sum": "sha256", "regexMatch": "matches",
}  # fmt: skip
_ARITHMETIC: Final = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%"}
_TRUE, _FALSE, _NULL = Constant(value=True), Constant(value=False), Constant(value=None)
_LITERALS: Final = {"true": _TRUE, "false": _FALSE, "nil": _NULL}


def parse_expr(source: str, resolve: Resolve) -> Term:
    return _Parser(source, _EXPR, resolve, []).whole()


def parse_when(source: str, holes: list[Term]) -> Term:
    """Argo fills in the placeholders and then parses.

    Here each stays one value, whatever it holds.
    """
    return _Parser(source, _WHEN, None, holes).whole()


def choose(test: Term, then: Term, otherwise: Term) -> Term:
    return IfPresent(test=apply("or_null", loosely("truth", test)), then=then, otherwise=otherwise)


def negated(term: Term) -> Term:
    return apply("not", loosely("truth", term))


class _Parser:
    def __init__(
        self, source: str, token: re.Pattern[str], resolve: Resolve | None, holes: list[Term]
    ) -> None:
        self._source, self._resolve, self._holes = source, resolve, holes[::-1]
        self._depth = 0
        if len(source) > limits.EXPRESSION_CHARS:
            raise Invalid("the expression is too long", "Compute the value in a step.")
        self._tokens = [(m.lastgroup or "", m[0]) for m in token.finditer(source)][::-1]

    def whole(self) -> Term:
        term = self._expression()
        if self._tokens:
            raise self._unexpected()
        if _height(term) > 60:
            raise Invalid("the expression has too many operators", "Compute the value in a step.")
        return term

    def _expression(self) -> Term:
        term = self._binary(0)
        if not self._take("?"):
            return term
        then = self._expression()
        self._expect(":")
        return choose(term, then, self._expression())

    def _binary(self, floor: int) -> Term:
        self._depth += 1
        if self._depth > 150:  # In all, so that it also bounds a long chain.
            raise Invalid("the expression has too many operators", "Compute the value in a step.")
        left = self._unary()
        while (power := _POWER.get(sign := self._next, 0)) > floor:
            self._tokens.pop()
            if negate := sign == "not":
                self._expect(sign := "in")
            left = _combine(sign, left, self._binary(power - (sign == "**")))
            left = negated(left) if negate else left
        return left

    def _unary(self) -> Term:
        if self._take("!") or (self._resolve and self._take("not")):
            return negated(self._binary(_UNARY))
        if self._take("-"):
            return loosely("-", Constant(value=0), self._binary(_UNARY))
        term = self._atom()
        for _ in range(20 if self._resolve else 0):
            if (key := self._key()) is not None:
                term = loosely("member", term, key)
            elif self._take("["):
                term = self._index(term)
        return term

    def _atom(self) -> Term:
        if self._take("("):
            values = self._until(")")
            return values[0] if len(values) == 1 else apply("list", *values)
        if self._take("["):
            return apply("list", *self._until("]"))
        if not self._tokens or self._tokens[-1][0] == "sign":
            raise self._unexpected()
        kind, word = self._tokens.pop()
        if kind == "string":
            return self._filled(_unquoted(word))
        if self._resolve is None:
            return loosely("word", self._filled(word))
        if kind == "number":
            return Constant(value=from_text(word, "int" if word.isdigit() else "float"))
        if word in _LITERALS:
            return _LITERALS[word]
        path = [word]
        while (key := self._key()) is not None:
            path.append(key)
        return _call(path, self._until(")")) if self._take("(") else self._resolve(path)

    def _key(self) -> str | None:
        """Of `.key` or `['key']`."""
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
            term = loosely("slice", term, start, _NULL if self._next == "]" else self._expression())
        else:
            term = loosely("member", term, start)
        self._expect("]")
        return term

    def _until(self, closing: str) -> list[Term]:
        values: list[Term] = []
        while not self._take(closing):
            if values:
                self._expect(",")
            values.append(self._expression())
        return values

    def _filled(self, text: str) -> Term:
        first, *rest = text.split(HOLE)
        parts = [part for after in rest for part in (self._holes.pop(), after)]
        return Join(parts=[first, *parts]) if parts else text

    @property
    def _next(self) -> str:
        return self._tokens[-1][1] if self._tokens else ""

    def _take(self, word: str) -> bool:
        return self._next == word and bool(self._tokens.pop())

    def _expect(self, word: str) -> None:
        if not self._take(word):
            raise self._unexpected()

    def _unexpected(self) -> Invalid:
        what = (
            f"{quote(self._next.replace(HOLE, '{{…}}'))} is not expected"
            if self._tokens
            else "it ends too soon"
        )
        fix = "Check its quotes and brackets. Closures, pipes, maps and `let` are not supported."
        return Invalid(f"cannot read {quote(self._source.replace(HOLE, '{{…}}'))}: {what}", fix)


def _combine(sign: str, left: Term, right: Term) -> Term:
    match sign:
        case "??":
            return FirstOf(options=[left, right])
        case "&&" | "and":
            return choose(left, loosely("truth", right), _FALSE)
        case "||" | "or":
            return choose(left, _TRUE, loosely("truth", right))
        case "==" | "!=" | "<" | "<=" | ">" | ">=":
            return apply("compare", left, sign, right)
        case "=~":
            return loosely("matches", left, right)
        case "!~":
            return negated(loosely("matches", left, right))
    return loosely("in" if sign == "IN" else sign, left, right)


def _call(path: list[str], arguments: list[Term]) -> Term:
    name = ".".join(path)
    if name in _FUNCTIONS:
        return loosely(_FUNCTIONS[name], *arguments)
    if path[0] == "sprig" and len(path) == 2:
        if path[1] in _SPRIG:
            return loosely(_SPRIG[path[1]], *arguments[-1:], *arguments[:-1])
        if path[1] in _ARITHMETIC:
            return loosely(
                "int", loosely(_ARITHMETIC[path[1]], *(loosely("int", a) for a in arguments))
            )
        if path[1] == "ternary" and len(arguments) == 3:
            return choose(arguments[2], arguments[0], arguments[1])
    known = [*_FUNCTIONS, *(f"sprig.{each}" for each in (*_SPRIG, *_ARITHMETIC, "ternary"))]
    raise Invalid(f"the function {name} is not supported", suggest(name, known, "functions"))


def _unquoted(word: str) -> str:
    escapes = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
    if word[0] == "`":
        return word[1:-1]
    return re.sub(r"\\(.)", lambda found: escapes.get(found[1], found[0]), word[1:-1])


def _height(term: Term) -> int:
    level, height = [term], 0
    while level := [child for each in level for child in children(each)]:
        height += 1
    return height

"""Parses CEL into a tree.

A run of operators of one precedence, or of fields and calls, becomes one node with a list. So only
brackets make the tree deeper, and a limit on those keeps Python's stack from overflowing.
"""

import re
from dataclasses import dataclass
from typing import Final, NoReturn, TypeAlias

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.expressions.cel.operators import INT_RANGE, UINT_RANGE, UInt

STRING: Final = (
    r"""[rR](?:"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"[^"\n]*"|'[^'\n]*')"""
    r"""|"{3}(?:[^\\]|\\[\s\S])*?"{3}|'{3}(?:[^\\]|\\[\s\S])*?'{3}"""
    r"""|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
)
"""A regular expression for a string literal: raw, in triple quotes, or plain."""
_TOKEN: Final = re.compile(
    rf"(?P<space>\s+|//[^\n]*)|(?P<string>[bB]?(?:{STRING}))"
    r"|(?P<double>[0-9]*\.[0-9]+(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)"
    r"|(?P<int>(?:0x[0-9a-fA-F]+|[0-9]+)[uU]?)|(?P<name>[A-Za-z_][A-Za-z0-9_]*)"
    r"|(?P<sign>[=!<>]=|&&|\|\||[\s\S])"
)
_ESCAPE: Final = re.compile(
    r"\\(?:[xX](?P<hex>[0-9a-fA-F]{2})|(?P<octal>[0-3][0-7]{2})"
    r"|(?P<unicode>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(?P<letter>[\s\S]))"
)
_LETTERS: Final = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))
_KEYWORDS: Final = {"true": True, "false": False, "null": None}
_PRECEDENCE: Final = (
    ("||",),
    ("&&",),
    ("==", "!=", "<", "<=", ">", ">=", "in"),
    ("+", "-"),
    ("*", "/", "%"),
)


@dataclass(slots=True)
class Literal:
    value: Json


@dataclass(slots=True)
class Name:
    name: str


@dataclass(slots=True)
class ListOf:
    items: list["Tree"]


@dataclass(slots=True)
class MapOf:
    entries: list[tuple["Tree", "Tree"]]


@dataclass(slots=True)
class Call:
    name: str
    arguments: list["Tree"]


@dataclass(slots=True)
class Field:
    name: str


@dataclass(slots=True)
class Index:
    key: "Tree"


@dataclass(slots=True)
class Path:
    """A value followed by fields, indexes and method calls, as in `a.b[0].size()`."""

    start: "Tree"
    steps: list[Field | Index | Call]


@dataclass(slots=True)
class Unary:
    signs: str
    operand: "Tree"


@dataclass(slots=True)
class Binary:
    """Operands that are joined by operators of one precedence, as in `a + b - c`."""

    first: "Tree"
    rest: list[tuple[str, "Tree"]]


@dataclass(slots=True)
class Conditional:
    """`a ? b : c ? d : e`, as its pairs of a condition and a value, and the last value."""

    cases: list[tuple["Tree", "Tree"]]
    otherwise: "Tree"


Tree: TypeAlias = Literal | Name | ListOf | MapOf | Call | Path | Unary | Binary | Conditional


def parse_tree(source: str) -> Tree:
    if len(source) > limits.GENERATED_EXPRESSION_CHARS:
        message = f"the expression is longer than {limits.GENERATED_EXPRESSION_CHARS:,} characters"
        raise Invalid(message, "Compute the value in a task.")
    return _Parser(source).whole()


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tokens = (each for each in _TOKEN.finditer(source) if each.lastgroup != "space")
        self._depth = 0
        self._advance()

    def whole(self) -> Tree:
        tree = self._expression()
        if self._kind != "end":
            self._fail(f"{quote(self._text)} is not expected")
        return tree

    def _advance(self) -> None:
        token = next(self._tokens, None)
        self._kind: str | None = token.lastgroup if token else "end"
        self._text = token[0] if token else ""
        self._at = token.start() if token else len(self._source)

    def _accept(self, text: str) -> bool:
        if found := self._text == text:
            self._advance()
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self._fail(f"{text} is missing")

    def _fail(self, reason: str) -> NoReturn:
        where = f"{reason}, at character {self._at + 1}"
        message = f"{quote(self._source)} is not a CEL expression: {where}"
        raise Invalid(message, "Check its brackets, quotes and operators.")

    def _expression(self) -> Tree:
        if self._depth > limits.EXPRESSION_NESTING:
            self._fail(f"it is nested more than {limits.EXPRESSION_NESTING} deep")
        self._depth += 1
        cases, last = [], self._binary(0)
        while self._accept("?"):
            cases.append((last, self._binary(0)))
            self._expect(":")
            last = self._binary(0)
        self._depth -= 1
        return Conditional(cases, last) if cases else last

    def _binary(self, level: int) -> Tree:
        if level == len(_PRECEDENCE):
            return self._unary()
        first, rest = self._binary(level + 1), []
        while (sign := self._text) in _PRECEDENCE[level]:
            self._advance()
            rest.append((sign, self._binary(level + 1)))
        return Binary(first, rest) if rest else first

    def _unary(self) -> Tree:
        signs = ""
        while self._text in ("!", "-"):
            signs += self._text
            self._advance()
        # The minus belongs to the literal, or the smallest int could not be written.
        if signs.endswith("-") and self._kind == "int" and self._text[-1] not in "uU":
            signs, operand = signs[:-1], self._path(self._integer(-1))
        else:
            operand = self._path(self._primary())
        return Unary(signs, operand) if signs else operand

    def _path(self, start: Tree) -> Tree:
        steps: list[Field | Index | Call] = []
        while True:
            if self._accept("."):
                name = self._name()
                steps.append(Call(name, self._items(")")) if self._accept("(") else Field(name))
            elif self._accept("["):
                steps.append(Index(self._expression()))
                self._expect("]")
            else:
                return Path(start, steps) if steps else start

    def _primary(self) -> Tree:
        if self._accept("("):
            inner = self._expression()
            self._expect(")")
            return inner
        if self._accept("["):
            return ListOf(self._items("]"))
        if self._accept("{"):
            return self._map()
        if self._kind == "int":
            return self._integer(1)
        if self._kind == "double":
            return self._literal(float(self._text))
        if self._kind == "string":
            return self._literal(self._string())
        if self._text in _KEYWORDS:
            return self._literal(_KEYWORDS[self._text])
        name = self._name()
        if not self._accept("("):
            return Name(name)
        arguments = self._items(")")
        if name == "has":
            last = arguments[0] if len(arguments) == 1 else None
            if not (isinstance(last, Path) and isinstance(last.steps[-1], Field)):
                self._fail("has() takes a field, as in has(a.b). For a key, write 'b' in a")
        return Call(name, arguments)

    def _name(self) -> str:
        name = self._text
        if self._kind != "name" or name in (*_KEYWORDS, "in"):
            self._fail(f"{quote(name)} is not expected" if name else "it ends too early")
        self._advance()
        return name

    def _items(self, closing: str) -> list[Tree]:
        items = []
        while not self._accept(closing):
            items.append(self._expression())
            if not self._accept(","):
                self._expect(closing)
                break
        return items

    def _map(self) -> MapOf:
        entries = []
        while not self._accept("}"):
            key = self._expression()
            self._expect(":")
            entries.append((key, self._expression()))
            if not self._accept(","):
                self._expect("}")
                break
        return MapOf(entries)

    def _literal(self, value: Json) -> Literal:
        self._advance()
        return Literal(value)

    def _integer(self, sign: int) -> Literal:
        digits = self._text.rstrip("uU")
        is_unsigned = digits != self._text
        # Python refuses to convert thousands of digits, and no number that long fits anyway.
        value = sign * int(digits, 16 if "x" in digits else 10) if len(digits) < 100 else 2**64
        if value not in (UINT_RANGE if is_unsigned else INT_RANGE):
            self._fail("the integer does not fit in 64 bits")
        return self._literal(UInt(value) if is_unsigned else value)

    def _string(self) -> str | bytes:
        body = self._text.lstrip("bBrR")
        prefix = self._text[: -len(body)].lower()
        quotes = 3 if body[:3] in ('"""', "'''") else 1
        body = body[quotes:-quotes]
        pieces, position = [], 0
        for escape in () if "r" in prefix else _ESCAPE.finditer(body):
            pieces += [body[position : escape.start()].encode(), self._escape(escape, prefix)]
            position = escape.end()
        data = b"".join([*pieces, body[position:].encode()])
        return data if "b" in prefix else data.decode()

    def _escape(self, escape: re.Match[str], prefix: str) -> bytes:
        if digits := escape["hex"] or escape["octal"]:
            code = int(digits, 16 if escape["hex"] else 8)
            return bytes([code]) if "b" in prefix else chr(code).encode()
        if escape["letter"] in _LETTERS:
            return _LETTERS[escape["letter"]].encode()
        try:
            return chr(int((escape["unicode"] or "")[1:], 16)).encode()
        except (ValueError, OverflowError):
            self._fail(f"{escape[0]} is not an escape. For a backslash, write two")

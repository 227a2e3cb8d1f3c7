"""Parses the expression inside `${{ }}`: finds what it reads, and checks that each name exists.

Expressions are CEL, except that a name may hold hyphens, as in `tasks.fit-model`. Such names are
rewritten with brackets. The term lists the addresses that it reads, and from those the graph gets
its dependencies.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Final, TypeAlias

from refloat.common import limits
from refloat.common.problems import Invalid, quote, suggest
from refloat.expressions import cel
from refloat.expressions.cel import STRING
from refloat.plan.terms import Address, Cel, Read, Term

Names: TypeAlias = Mapping[str, "Names | None"]
"""The names in scope, as a tree. None marks a value, whose own keys are not known."""

_TOKEN: Final = re.compile(rf"[bB]?(?:{STRING})|[0-9][\w.]*|\.\s*\w+|(?P<name>[A-Za-z_]\w*)|[\s\S]")
_STEP: Final = re.compile(r"""\s*(?:\.\s*([\w-]+)|\[\s*(?:"([^"\\]*)"|'([^'\\]*)')\s*\])""")
_BINDER: Final = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(\w+)\s*,")
"""A CEL macro such as `.map(x, …)`, which defines a variable of its own."""
_IDENTIFIER: Final = re.compile(r"(?!(?:in|true|false|null)$)[A-Za-z_]\w*", re.ASCII)
_LITERALS: Final = {"true", "false", "null", "in"}
_NOUNS: Final = {
    1: {"tasks": "tasks", "params": "parameters", "item": "parameters"},
    3: {"tasks": "outputs"},
}
"""What a suggestion calls the known names, by the depth and the root of an address."""


@dataclass
class _Chain:
    """A reference such as `tasks.fit.outputs.loss`, and where it ends in the source."""

    address: Address
    end: int
    is_value: bool
    """Whether the address leads to a value, and not to a set of names such as `params`."""


def parse_expression(source: str, names: Names) -> Term:
    """The term for `source`. A plain reference becomes a `Read`, which needs no CEL to evaluate."""
    check_size(source)
    bound = set(_BINDER.findall(source))
    pieces: list[str] = []
    reads: dict[Address, None] = {}
    position = 0
    while token := _TOKEN.match(source, position):
        name, position = token["name"], token.end()
        if not name or name in bound | _LITERALS or source[position:].lstrip().startswith("("):
            pieces.append(token[0])
            continue
        if name not in names:
            raise Invalid(f"{quote(name)} is not defined", _fix_name(name, names))
        chain = _follow(source, position, name, names)
        if not pieces and chain.is_value and re.fullmatch(r"(\.\w+)*", source[chain.end :]):
            return Read(address=chain.address, keys=tuple(source[chain.end :].split(".")[1:]))
        position = chain.end
        reads[chain.address] = None
        pieces += [name, *map(_as_cel_access, chain.address[1:])]
    check_functions(rewritten := "".join(pieces))
    return Cel(source=rewritten, reads=list(reads))


def free_names(source: str) -> list[str]:
    """The variables that `source` reads."""
    bound = set(_BINDER.findall(source)) | _LITERALS
    return [
        token["name"]
        for token in _TOKEN.finditer(source)
        if token["name"]
        and token["name"] not in bound
        and not source[token.end() :].lstrip().startswith("(")
    ]


def check_functions(source: str) -> None:
    for function in sorted(cel.parse(source).functions):
        if function not in cel.FUNCTIONS:
            fix = suggest(function, cel.FUNCTIONS, "functions")
            raise Invalid(f"there is no function {quote(function)}", fix)


def _follow(source: str, position: int, root: str, names: Names) -> _Chain:
    """Follow `.name` and `["name"]` from `root` for as long as they name things in scope."""
    address, below = [root], names[root]
    while below is not None and (step := _STEP.match(source, position)):
        if step[1] and source[step.end() :].lstrip().startswith("("):
            break  # A method, such as params.size().
        key = _name_before_minus(step[1], below) if step[1] else step[2] or step[3] or ""
        if step[1] and (dotted := _dotted_name(source[step.start(1) :], key, below)):
            fix = f"Write {'.'.join(address)}['{dotted}']."
            raise Invalid(f"the name {quote(dotted)} holds a dot, so it needs brackets", fix)
        if key not in below:
            if address == ["run"] and key in ("state", "failure"):
                raise Invalid(f"run.{key} is not known yet", "Only `finally` can read it.")
            what = _NOUNS.get(len(address), {}).get(root, "names")
            raise Invalid(f"{'.'.join(address)} has no {quote(key)}", suggest(key, below, what))
        position = step.start(1) + len(key) if step[1] else step.end()
        address.append(key)
        below = below[key]
    if address == ["tasks"]:
        raise Invalid(
            "`tasks` must be followed by a task's name", "Write tasks.<name>.outputs.<name>."
        )
    return _Chain(tuple(address), position, below is None)


def _name_before_minus(word: str, known: Collection[str]) -> str:
    """The part of `word` that is a name.

    In `tasks.fit-model` the hyphen is part of the name, and in `params.n-1` it subtracts.
    """
    candidate = word
    while candidate not in known and "-" in candidate:
        candidate = candidate.rpartition("-")[0]
    subtracts = re.match(r"$|-([0-9]|$|params$|tasks$|item$|index$)", word[len(candidate) :])
    return candidate if candidate in known and subtracts else word


def _dotted_name(rest: str, key: str, known: Collection[str]) -> str | None:
    """If `key` is unknown, the known name with a dot, such as `report.html`, that begins `rest`."""
    names = () if key in known else known
    return next((name for name in names if "." in name and rest.startswith(name)), None)


def _as_cel_access(key: str) -> str:
    return f".{key}" if _IDENTIFIER.fullmatch(key) else f'["{key}"]'


def _fix_name(name: str, names: Names) -> str:
    if name in ("item", "index"):
        return "Only a task with `for_each` or `search` has it."
    if name == "previous":
        return "Say which earlier run is meant, under the pipeline's `previous`."
    for root, below in names.items():
        if below and name in below:
            return f"Did you mean {root}.{name}?"
    return suggest(name, names, "names in scope")


def check_size(source: str) -> None:
    """Refuse an expression that is empty, too long or too deeply nested."""
    if not source:
        raise Invalid("the expression is empty", "Write ${{ params.name }}, for example.")
    if len(source) > limits.EXPRESSION_CHARS:
        message = f"the expression is longer than {limits.EXPRESSION_CHARS:,} characters"
        raise Invalid(message, "Compute the value in a task.")
    depth = 0
    for token in _TOKEN.finditer(source):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth > limits.EXPRESSION_NESTING:
            message = f"the expression is nested more than {limits.EXPRESSION_NESTING} deep"
            raise Invalid(message, "Compute the value in a task.")

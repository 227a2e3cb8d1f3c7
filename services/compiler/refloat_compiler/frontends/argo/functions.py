"""Turns calls of expr's and sprig's functions into terms.

Sprig is the library of Go template functions that Argo offers as `sprig.*`. The functions
themselves are operators in `refloat.expressions`, and this module maps names and argument orders.
"""

from typing import Final

from refloat.common.problems import Invalid, suggest
from refloat.expressions import jsonpath
from refloat.expressions.golang import sprig
from refloat.plan.terms import (
    Apply,
    Constant,
    Each,
    FirstOf,
    IfPresent,
    Read,
    Term,
    addresses,
    apply,
    children,
    text_operator,
)

ELEMENT: Final = Read(address=("each",))
"""The current element, which a closure writes as `#`."""
WITH_CLOSURE: Final = ("map", "filter", "find", "count", "all", "any", "one", "none")

_NO_ITEMS: Final = Constant(value="[]")

# Each table maps a function's name to the operator that implements it.
_SAME_NAME: Final = """
    int float len trim trimPrefix trimSuffix join toBase64 fromBase64 abs keys first last sort
    reverse concat get
"""
_OF_EXPR: Final = """
    jsonpath upper lower replace split indexOf ceil floor round min max sum mean uniq toJSON
    fromJSON
"""
_FUNCTIONS: Final = {
    **{name: name for name in _SAME_NAME.split()},
    **{name: f"expr.{name}" for name in _OF_EXPR.split()},
    "asInt": "int", "asFloat": "float", "string": "go.print", "toJson": "go.json",
    "hasPrefix": "startsWith", "hasSuffix": "endsWith", "values": "mapValues",
}  # fmt: skip
_SAME_IN_SPRIG: Final = """
    trim trimPrefix trimSuffix replace default contains regexFind first last keys reverse nospace
    empty
"""
_SPRIG_SUBJECT_LAST: Final = {
    **{name: name for name in _SAME_IN_SPRIG.split()},
    "upper": "expr.upper", "lower": "expr.lower", "toString": "go.print", "toJson": "go.json",
    "splitList": "expr.split", "hasPrefix": "startsWith", "hasSuffix": "endsWith",
    "b64enc": "toBase64", "sha256sum": "sha256", "regexMatch": "matches", "trimAll": "trim",
}  # fmt: skip
"""Sprig takes the value to work on as the last argument, and these operators take it first."""
_SPRIG_IN_ORDER: Final = {
    **{name: name for name in ("printf", "coalesce", "hasKey", "concat")},
    **{name.removeprefix("sprig."): name for name in sprig.OPERATORS},
}
_SPECIAL: Final = ("ternary", "list", "dict")


def choose(test: Term, then: Term, otherwise: Term) -> Term:
    """The term for `test ? then : otherwise`. Only the chosen side is evaluated."""
    return IfPresent(
        test=apply("or_null", text_operator("truth", test)), then=then, otherwise=otherwise
    )


def negated(term: Term) -> Term:
    return apply("not", text_operator("truth", term))


def with_empty_fallback(gathered: Term) -> Term:
    """A loop's output, which is the text `[]` if the loop had no items."""
    return FirstOf(options=[gathered, _NO_ITEMS])


def without_empty_fallback(term: Term) -> Term:
    """Undo `with_empty_fallback`, for a reader whose own default should apply instead."""
    if isinstance(term, Apply) and term.function == "loosely.go.text":
        return text_operator("go.text", without_empty_fallback(term.arguments[0]))
    is_gathered = isinstance(term, FirstOf) and term.options[1:] == [_NO_ITEMS]
    return children(term)[0] if is_gathered else term


def call(name: str, arguments: list[Term]) -> Term:
    """The term for a call of the function `name`. Raises Invalid if it is not supported."""
    if name == "jsonpath" and arguments and isinstance(path := arguments[-1], str):
        jsonpath.check(path)
    if name in _FUNCTIONS:
        return text_operator(_FUNCTIONS[name], *arguments)
    if name in WITH_CLOSURE:
        return _with_closure(name, arguments)
    of_sprig = [*_SPRIG_SUBJECT_LAST, *_SPRIG_IN_ORDER, *_SPECIAL]
    known = [*_FUNCTIONS, *WITH_CLOSURE, *(f"sprig.{each}" for each in of_sprig)]
    if name not in known:
        raise Invalid(f"the function {name} is not supported", suggest(name, known, "functions"))
    return _sprig(name.removeprefix("sprig."), arguments)


def _sprig(name: str, arguments: list[Term]) -> Term:
    if name == "date" and arguments:
        _check_date_argument(arguments[-1])
    if name in _SPRIG_SUBJECT_LAST:
        return text_operator(_SPRIG_SUBJECT_LAST[name], *arguments[-1:], *arguments[:-1])
    if name in _SPRIG_IN_ORDER:
        return text_operator(_SPRIG_IN_ORDER[name], *arguments)
    match name, arguments:
        case "ternary", [then, otherwise, test]:
            return choose(test, then, otherwise)
        case "list", _:
            return apply("list", *arguments)
        case "dict", _ if len(arguments) % 2 == 0:
            return apply("map", *arguments)
    raise Invalid(f"sprig.{name} cannot take {len(arguments)} arguments", "Check the call.")


def _check_date_argument(term: Term) -> None:
    """Refuse an argument for which `sprig.date` would give the current time.

    Sprig ignores a time that is given as text, and reads the clock. The workflow's start is
    allowed, because it is close to that time. A number of seconds is used as it is.
    """
    if isinstance(term, Apply) and term.function.rpartition(".")[2] in ("int", "int64", "atoi"):
        return
    if isinstance(term, Constant) and isinstance(term.value, int):
        return
    names = [address[-1] for address in addresses(term)]
    if len(names) != 1 or not names[0].startswith(("started_at", "workflow.creationTimestamp")):
        raise Invalid(
            "in Argo, sprig.date ignores this moment and gives the current time",
            "Give it workflow.creationTimestamp, or asInt() of the seconds since 1970.",
        )


def _with_closure(name: str, arguments: list[Term]) -> Term:
    if len(arguments) != 2:
        raise Invalid(f"{name} takes a list and a closure", f"Write {name}(list, # > 1).")
    listed, closure = text_operator("items", arguments[0]), arguments[1]
    if name == "map":
        return Each(items=listed, term=closure)
    test = negated(closure) if name == "all" else text_operator("truth", closure)
    kept = text_operator("kept", Each(items=listed, term=apply("list", ELEMENT, test)))
    if name in ("filter", "find"):
        return kept if name == "filter" else text_operator("first", kept)
    if name == "count":
        return text_operator("len", kept)
    wanted = Constant(value=int(name == "one"))
    return apply("compare", text_operator("len", kept), ">" if name == "any" else "==", wanted)

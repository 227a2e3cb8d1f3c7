"""The functions of expr and of sprig, as terms."""

from functools import reduce
from typing import Final

from refloat.problems import Invalid, suggest
from refloat.terms import Constant, Each, IfPresent, Read, Term, apply, loosely

ELEMENT: Final = Read(address=("each",))
"""A closure's `#`."""
WITH_CLOSURE: Final = ("map", "filter", "find", "count", "all", "any", "one", "none")

_OWN: Final = """
    int float toJson jsonpath len upper lower trim trimPrefix trimSuffix replace split join indexOf
    toBase64 fromBase64 abs ceil floor round min max sum mean keys first last sort reverse uniq
    concat get
"""
_FUNCTIONS: Final = {name: name for name in _OWN.split()} | {
    "asInt": "int", "asFloat": "float", "string": "text", "toJSON": "toJson",
    "fromJSON": "fromJson", "hasPrefix": "startsWith", "hasSuffix": "endsWith",
    "values": "mapValues",
}  # fmt: skip
# In sprig, what a function works on comes last.
_SAME_IN_SPRIG: Final = """
    int upper lower title trim trimPrefix trimSuffix trunc replace join default quote contains
    toJson fromJson regexFind first last keys uniq reverse substr nospace empty date until
    base dir ext
"""
_SPRIG: Final = {name: name for name in _SAME_IN_SPRIG.split()} | {
    "atoi": "int", "int64": "int", "float64": "float", "toString": "text", "splitList": "split",
    "hasPrefix": "startsWith", "hasSuffix": "endsWith", "b64enc": "toBase64",
    "b64dec": "fromBase64", "sha256sum": "sha256", "regexMatch": "matches", "trimAll": "trim",
    "toRawJson": "toJson", "has": "contains", "sortAlpha": "sort",
}  # fmt: skip
_IN_ORDER: Final = ("printf", "coalesce", "regexReplaceAll", "get", "hasKey", "concat")
# These take text for numbers, as parameters are: whole ones, or with `f` any.
_ARITHMETIC: Final = {
    f"{name}{suffix}": (sign, kind)
    for name, sign in {
        "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "min": "min", "max": "max"
    }.items()
    for suffix, kind in (("", "int"), ("f", "float"))
}  # fmt: skip
_ON_FLOATS: Final = ("ceil", "floor", "round")
_SPECIAL: Final = ("ternary", "list", "dict", "add1")


def choose(test: Term, then: Term, otherwise: Term) -> Term:
    return IfPresent(test=apply("or_null", loosely("truth", test)), then=then, otherwise=otherwise)


def negated(term: Term) -> Term:
    return apply("not", loosely("truth", term))


def call(name: str, arguments: list[Term]) -> Term:
    if name in _FUNCTIONS:
        return loosely(_FUNCTIONS[name], *arguments)
    if name in WITH_CLOSURE:
        return _with_closure(name, arguments)
    sprig = [*_SPRIG, *_IN_ORDER, *_ARITHMETIC, *_ON_FLOATS, *_SPECIAL]
    known = [*_FUNCTIONS, *WITH_CLOSURE, *(f"sprig.{each}" for each in sprig)]
    if name not in known:
        raise Invalid(f"the function {name} is not supported", suggest(name, known, "functions"))
    return _sprig(name.removeprefix("sprig."), arguments)


def _sprig(name: str, arguments: list[Term]) -> Term:
    if name in _SPRIG:
        return loosely(_SPRIG[name], *arguments[-1:], *arguments[:-1])
    if name in _IN_ORDER:
        return loosely(name, *arguments)
    match name, arguments:
        case "ternary", [then, otherwise, test]:
            return choose(test, then, otherwise)
        case "list", _:
            return apply("list", *arguments)
        case "dict", _ if len(arguments) % 2 == 0:
            return apply("map", *arguments)
        case "add1", [number]:
            return _sprig("add", [number, Constant(value=1)])
        case _, [number, *places] if name in _ON_FLOATS:
            return loosely(name, loosely("float", number), *places)
        case _, [_, *_] if name in _ARITHMETIC:
            sign, kind = _ARITHMETIC[name]
            numbers: list[Term] = [loosely(kind, each) for each in arguments]
            return loosely(kind, reduce(lambda left, right: loosely(sign, left, right), numbers))
    raise Invalid(f"sprig.{name} cannot take {len(arguments)} arguments", "Check the call.")


def _with_closure(name: str, arguments: list[Term]) -> Term:
    if len(arguments) != 2:
        raise Invalid(f"{name} takes a list and a closure", f"Write {name}(list, # > 1).")
    listed, closure = loosely("items", arguments[0]), arguments[1]
    if name == "map":
        return Each(items=listed, term=closure)
    test = negated(closure) if name == "all" else loosely("truth", closure)
    kept = loosely("kept", Each(items=listed, term=apply("list", ELEMENT, test)))
    if name in ("filter", "find"):
        return kept if name == "filter" else loosely("first", kept)
    if name == "count":
        return loosely("len", kept)
    wanted = Constant(value=int(name == "one"))
    return apply("compare", loosely("len", kept), ">" if name == "any" else "==", wanted)

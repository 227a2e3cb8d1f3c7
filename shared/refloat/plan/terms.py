"""Terms: how a plan says where a value comes from.

Every format has its own placeholders, such as `${{ params.rate }}` or `{{inputs.parameters.rate}}`.
A front end parses them once, at compile time, into terms. A term is a small expression tree that
can be stored as JSON, and a plain string is a term that stands for itself.

`evaluate` computes a term's value from a scope, which is a nested mapping. The text `--rate=${{
params.rate }}` works like this:

    >>> term = Join(parts=["--rate=", Read(address=("params", "rate"))])
    >>> evaluate(term, {"params": {"rate": 0.1}})
    '--rate=0.1'
    >>> evaluate(term, {"params": {}}) is ABSENT
    True
    >>> evaluate(FirstOf(options=[term, "--auto"]), {"params": {}})
    '--auto'

Terms are evaluated in two stages, with different scopes (`model.py` has an example):

1. The scheduler evaluates a node's conditions and inputs. Their scope has the graph's parameters
   and the outputs of the nodes that have ended.
2. The executor evaluates the terms of the body. Their scope has those inputs, and what only the
   executor knows, such as the local paths of artifacts.

A value is never searched for placeholders, so an output that happens to contain `${{ … }}` stays as
it is. And because a term is data, `addresses` can tell what it reads without evaluating it.

A term whose source produced nothing, such as the output of a skipped node, evaluates to `ABSENT`.
That is not an error. Most terms pass it on, `ListOf` and `MapOf` leave the entry out, and `FirstOf`
and `IfPresent` choose an alternative.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Annotated, Final, Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import ValueType, conform, is_artifact, to_text, whole_numbers
from refloat.expressions import budget, cel
from refloat.plan.functions import FUNCTIONS

Address: TypeAlias = tuple[str, ...]
"""The keys that lead to a value in a scope, such as ("tasks", "train", "outputs", "loss")."""


class _Absent(Enum):
    ABSENT = "absent"


ABSENT: Final = _Absent.ABSENT
"""The value of a term whose source produced nothing. It differs from null, 0 and ""."""
_OPERATIONS_PER_CALL: Final = 20


class Constant(Model):
    """A fixed JSON value."""

    op: Literal["constant"] = "constant"
    value: Json


class Read(Model):
    """The value at `address` in the scope, or the part of it to which `keys` lead.

    The two differ in what a missing key means. If nothing is at `address`, the term is absent. If
    the value is there but lacks one of the `keys`, that is an error.
    """

    op: Literal["read"] = "read"
    address: Address
    keys: tuple[str, ...] = ()


class Cel(Model):
    """A CEL expression, and the addresses that it `reads`.

    The expression is given only those parts of the scope, so its cost does not grow with the size
    of the run. It is absent if it fails on a missing key while one of those addresses is absent.
    """

    op: Literal["cel"] = "cel"
    source: str
    reads: list[Address]


class Join(Model):
    """The text of all the parts, concatenated. It is absent if any part is absent."""

    op: Literal["join"] = "join"
    parts: list["Term"]


class ListOf(Model):
    """A list of those items that are not absent.

    With `splice`, an item that is itself a list is replaced by its own items.
    """

    op: Literal["list"] = "list"
    items: list["Term"]
    splice: bool = False


class MapOf(Model):
    """A map of those entries that are not absent."""

    op: Literal["map"] = "map"
    entries: dict[str, "Term"]


class FirstOf(Model):
    """The first option that is neither absent nor null. It is absent if there is none.

    This expresses a default, or the output of whichever branch ran.
    """

    op: Literal["first"] = "first"
    options: list["Term"]


class IfPresent(Model):
    """The value of `then` if `test` is neither absent nor null, and else that of `otherwise`."""

    op: Literal["if"] = "if"
    test: "Term"
    then: "Term"
    otherwise: "Term"


class Convert(Model):
    """The value of `term`, converted to the type `to`. Absent and null are passed on unchanged.

    Besides the value types, there are two special conversions. `whole` turns 2.0 into 2 at any
    depth. `argument` gives text, or a list of texts, with each `$` doubled so that Kubernetes does
    not expand `$(NAME)` in it.
    """

    op: Literal["convert"] = "convert"
    term: "Term"
    to: ValueType | Literal["whole", "argument"]


class Apply(Model):
    """The result of a built-in function. It is absent if any argument is absent."""

    op: Literal["apply"] = "apply"
    function: str
    """A key of `functions.FUNCTIONS`."""
    arguments: list["Term"]


class Each(Model):
    """A list with the value of `term` for each item of `items`. `term` reads the item as `each`."""

    op: Literal["each"] = "each"
    items: "Term"
    term: "Term"


Term: TypeAlias = (
    str
    | Annotated[
        Constant
        | Read
        | Cel
        | Join
        | ListOf
        | MapOf
        | FirstOf
        | IfPresent
        | Convert
        | Apply
        | Each,
        Field(discriminator="op"),
    ]
)


NOTHING: Final = FirstOf(options=[])
"""A term that is always absent."""


def apply(function: str, *arguments: Term) -> Apply:
    """Build a term that applies a function of `functions.py`."""
    return Apply(function=function, arguments=list(arguments))


def text_operator(operator: str, *arguments: Term) -> Apply:
    """Build a term that applies an operator of `expressions/text_operators.py`."""
    return apply(f"loosely.{operator}", *arguments)


def evaluate(term: Term, scope: Mapping[str, Json]) -> Json:
    """Return the value of `term` in `scope`, or ABSENT.

    Raises Invalid if a value does not suit the term, such as text that is converted to an int,
    or if the evaluation takes too many operations.
    """
    if isinstance(term, str | Constant | Read):
        return _evaluate(term, scope)
    with budget.Budget():
        return _evaluate(term, scope)


def _evaluate(term: Term, scope: Mapping[str, Json]) -> Json:
    match term:
        case str():
            return term
        case Constant():
            return term.value
        case Read():
            return _select_keys(_look_up(scope, term.address), term)
        case Cel():
            try:
                return cel.evaluate(term.source, _restrict_scope(scope, term.reads))
            except cel.Missing:
                # A missing key is a mistake, unless its source produced nothing.
                if any(_look_up(scope, address) is ABSENT for address in term.reads):
                    return ABSENT
                raise
        case Apply():
            arguments = [_evaluate(argument, scope) for argument in term.arguments]
            return ABSENT if ABSENT in arguments else _call(term.function, arguments)
        case Each():
            if (listed := _evaluate(term.items, scope)) is ABSENT:
                return ABSENT
            return [_element(term.term, {**scope, "each": item}) for item in listed]
        case Join():
            parts = [_evaluate(part, scope) for part in term.parts]
            budget.spend_on_size(parts)
            return ABSENT if ABSENT in parts else "".join(map(to_text, parts))
        case ListOf():
            items = [v for item in term.items if (v := _evaluate(item, scope)) is not ABSENT]
            budget.spend_on_length(*items)
            return [each for v in items for each in _as_list(v)] if term.splice else items
        case MapOf():
            return evaluate_all(term.entries, scope)
        case FirstOf():
            values = (_evaluate(option, scope) for option in term.options)
            return next(filter(_has_value, values), ABSENT)
        case IfPresent():
            given = _has_value(_evaluate(term.test, scope))
            return _evaluate(term.then if given else term.otherwise, scope)
        case Convert():
            return _convert(_evaluate(term.term, scope), term)


def _call(function: str, arguments: list[Json]) -> Json:
    budget.spend(_OPERATIONS_PER_CALL)
    budget.spend_on_length(*arguments)
    result = FUNCTIONS[function](*arguments)
    budget.spend_on_length(result)
    return result


def _element(term: Term, scope: Mapping[str, Json]) -> Json:
    """Each element may be the same large value, so the list is charged for their whole size."""
    budget.spend(_OPERATIONS_PER_CALL)
    budget.spend_on_size(value := _evaluate(term, scope))
    return value


def evaluate_all(terms: Mapping[str, Term], scope: Mapping[str, Json]) -> dict[str, Json]:
    """Evaluate each of the `terms`, and leave out those that are absent."""
    return {name: v for name, term in terms.items() if (v := evaluate(term, scope)) is not ABSENT}


def children(term: Term) -> list[Term]:
    """Return the terms that are directly inside `term`."""
    match term:
        case Join(parts=terms) | ListOf(items=terms) | FirstOf(options=terms):
            return terms
        case Apply():
            return term.arguments
        case Each():
            return [term.items, term.term]
        case MapOf():
            return list(term.entries.values())
        case IfPresent():
            return [term.test, term.then, term.otherwise]
        case Convert():
            return [term.term]
    return []


def addresses(term: Term) -> Iterator[Address]:
    """Yield every address that `term` may read from its scope."""
    if isinstance(term, Read):
        yield term.address
    elif isinstance(term, Cel):
        yield from term.reads
    for child in children(term):
        yield from addresses(child)


def inputs_read(terms: Iterable[Term]) -> set[str]:
    """Return the names of the inputs that the `terms` of a body read."""
    found = (address for term in terms for address in addresses(term))
    return {address[1] for address in found if address[0] in ("inputs", "artifacts")}


def _convert(value: Json, term: Convert) -> Json:
    if not _has_value(value):
        return value
    if term.to == "argument":
        words = [to_text(word).replace("$", "$$") for word in _as_list(value)]
        return words if isinstance(value, list) else words[0]
    if term.to == "whole":
        return whole_numbers(value)
    if term.to == "str" and is_artifact(value):
        raise Invalid("a path is passed where text is wanted", "Declare it as {type: path}.")
    return to_text(value) if term.to == "str" else conform(value, term.to)


def _as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [value]


def _has_value(value: Json) -> bool:
    return value is not ABSENT and value is not None


def _look_up(scope: Mapping[str, Json], address: Address) -> Json:
    value: Json = scope
    for key in address:
        if not isinstance(value, Mapping) or key not in value:
            return ABSENT
        value = value[key]
    return value


def _select_keys(value: Json, read: Read) -> Json:
    """Follow the `keys` of a read into the value at its address. A null on the way gives null."""
    if value is ABSENT:
        return ABSENT
    for key in read.keys:
        if value is None:
            return None
        if not isinstance(value, dict) or key not in value:
            fix = suggest(key, value, "keys") if isinstance(value, dict) else "Only a map has keys."
            raise Invalid(f"{'.'.join(read.address)} has no key {quote(key)}", fix)
        value = value[key]
    return value


def _restrict_scope(scope: Mapping[str, Json], reads: list[Address]) -> dict[str, Json]:
    """Return only those parts of `scope` to which `reads` lead.

    The parents of an absent value are still created, because CEL's `has(a.b)` fails if `a` is
    missing.
    """
    restricted: dict[str, Json] = {}
    # Longer addresses go first, so that a map which is read whole replaces its partial copy.
    for address in sorted(reads, key=len, reverse=True):
        parent = restricted
        for key in address[:-1]:
            parent = parent.setdefault(key, {})
        if (value := _look_up(scope, address)) is not ABSENT:
            parent[address[-1]] = value
    return restricted

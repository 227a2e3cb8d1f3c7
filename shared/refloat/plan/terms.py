"""Terms: how a plan says where a value comes from.

A front end parses its own placeholders into terms once, so a value that looks like a placeholder
is never read again. The scheduler evaluates a node's inputs against its graph, and the executor
evaluates the task against those inputs and its own paths. A plain string is a term for itself.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Annotated, Final, Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import ValueType, conform, is_artifact, to_text, whole_numbers
from refloat.expressions import cel
from refloat.plan.functions import FUNCTIONS

Address: TypeAlias = tuple[str, ...]
"""The keys that lead to a value in a scope, such as ("tasks", "train", "outputs", "loss")."""


class _Absent(Enum):
    ABSENT = "absent"


ABSENT: Final = _Absent.ABSENT
"""What a term gives when its source produced nothing. It is not null, 0 or the empty string."""


class Constant(Model):
    op: Literal["constant"] = "constant"
    value: Json


class Read(Model):
    """The value at `address`, if there is one, and then its `keys`, which must be there."""

    op: Literal["read"] = "read"
    address: Address
    keys: tuple[str, ...] = ()


class Cel(Model):
    """A CEL expression. It sees only what it `reads`, so its cost does not grow with the run."""

    op: Literal["cel"] = "cel"
    source: str
    reads: list[Address]


class Join(Model):
    """The text of each part, end to end. Absent if any part is."""

    op: Literal["join"] = "join"
    parts: list["Term"]


class ListOf(Model):
    """A list of the items that are present. With `splice`, a list stands for its own items."""

    op: Literal["list"] = "list"
    items: list["Term"]
    splice: bool = False


class MapOf(Model):
    """A map of the entries that are present."""

    op: Literal["map"] = "map"
    entries: dict[str, "Term"]


class FirstOf(Model):
    """The first option that is neither absent nor null: a default, or the branch that ran."""

    op: Literal["first"] = "first"
    options: list["Term"]


class IfPresent(Model):
    op: Literal["if"] = "if"
    test: "Term"
    then: "Term"
    otherwise: "Term"


class Convert(Model):
    """A value as another type. `whole` turns 2.0 into 2 at any depth.

    `argument` is text, or a list of it, in which Kubernetes will expand nothing.
    """

    op: Literal["convert"] = "convert"
    term: "Term"
    to: ValueType | Literal["whole", "argument"]


class Apply(Model):
    """One of functions.py. Absent if any argument is."""

    op: Literal["apply"] = "apply"
    function: str
    arguments: list["Term"]


class Each(Model):
    """A list of what `term` gives for each item of `items`, which it reads as `each`."""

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
    return Apply(function=function, arguments=list(arguments))


def text_operator(operator: str, *arguments: Term) -> Apply:
    """One of operators.py."""
    return apply(f"loosely.{operator}", *arguments)


def evaluate(term: Term, scope: Mapping[str, Json]) -> Json:
    """The value of `term`, or ABSENT. Raises Invalid if it can have neither."""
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
            arguments = [evaluate(argument, scope) for argument in term.arguments]
            return ABSENT if ABSENT in arguments else FUNCTIONS[term.function](*arguments)
        case Each():
            if (listed := evaluate(term.items, scope)) is ABSENT:
                return ABSENT
            return [evaluate(term.term, {**scope, "each": item}) for item in listed]
        case Join():
            parts = [evaluate(part, scope) for part in term.parts]
            return ABSENT if ABSENT in parts else "".join(map(to_text, parts))
        case ListOf():
            items = [v for item in term.items if (v := evaluate(item, scope)) is not ABSENT]
            return [each for v in items for each in _as_list(v)] if term.splice else items
        case MapOf():
            return evaluate_all(term.entries, scope)
        case FirstOf():
            values = (evaluate(option, scope) for option in term.options)
            return next(filter(_has_value, values), ABSENT)
        case IfPresent():
            given = _has_value(evaluate(term.test, scope))
            return evaluate(term.then if given else term.otherwise, scope)
        case Convert():
            return _convert(evaluate(term.term, scope), term)


def evaluate_all(terms: Mapping[str, Term], scope: Mapping[str, Json]) -> dict[str, Json]:
    """The values of those `terms` that are present."""
    return {name: v for name, term in terms.items() if (v := evaluate(term, scope)) is not ABSENT}


def children(term: Term) -> list[Term]:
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
    """Everything that `term` may read from its scope."""
    if isinstance(term, Read):
        yield term.address
    elif isinstance(term, Cel):
        yield from term.reads
    for child in children(term):
        yield from addresses(child)


def inputs_read(terms: Iterable[Term]) -> set[str]:
    """The names of the inputs that a body's `terms` read."""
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
    """The part of `scope` that `reads` lead to. Parents of an absent value stay, for `has()`."""
    restricted: dict[str, Json] = {}
    # Longer addresses go first, so that a map which is read whole replaces its partial copy.
    for address in sorted(reads, key=len, reverse=True):
        parent = restricted
        for key in address[:-1]:
            parent = parent.setdefault(key, {})
        if (value := _look_up(scope, address)) is not ABSENT:
            parent[address[-1]] = value
    return restricted

"""Evaluates CEL, the Common Expression Language, on JSON values.

`syntax` parses an expression, and `interpreter` turns the tree into Python closures, which call
`operators`, `functions` and `times`. Besides CEL's own functions there are `range`, `min`, `max`
and `sum`.

Refloat has its own interpreter because it needs three things that the libraries lack:

- Every evaluation has a budget, so that it ends soon and in bounded memory.
- Values are read where they are, so indexing a large list does not convert the whole list.
- The same inputs give the same result, including the order of a map's keys.
"""

from functools import lru_cache

from refloat.common import limits
from refloat.common.model import Json
from refloat.common.problems import Invalid, quote
from refloat.expressions import budget
from refloat.expressions.cel.functions import FUNCTIONS
from refloat.expressions.cel.interpreter import Program
from refloat.expressions.cel.operators import CelError, NoSuchKey, type_name
from refloat.expressions.cel.syntax import STRING, parse_tree

__all__ = ["FUNCTIONS", "STRING", "Missing", "evaluate", "parse"]


class Missing(Invalid):
    """An expression read a key or an item that is not there."""


@lru_cache(maxsize=4096)
def parse(source: str) -> Program:
    """Compile an expression, or raise Invalid with the position of its syntax error."""
    return Program(parse_tree(source))


def evaluate(source: str, variables: dict[str, Json]) -> Json:
    """Return the value of an expression. Raise Missing or Invalid if it has none."""
    program = parse(source)
    try:
        with budget.Budget():
            return _as_json(program.run(variables), 0)
    except budget.OverBudget:
        raise budget.OverBudget(quote(source)) from None
    except (RecursionError, OverflowError) as error:
        reason = "is nested too deeply" if isinstance(error, RecursionError) else "is too large"
        message = f"{quote(source)} cannot be evaluated: a value in it {reason}"
        raise Invalid(message, "Compute the value in a task.") from None
    except CelError as error:
        kind = Missing if isinstance(error, NoSuchKey) else Invalid
        raise kind(f"{quote(source)} cannot be evaluated: {error.message}", error.fix) from None


def _as_json(value: Json, depth: int) -> Json:
    """Copy a result, and refuse what JSON cannot hold.

    A map keeps the order of its keys, because a Python step can see it.
    """
    kind = type(value)
    if kind is int or kind is bool or value is None:
        return value
    if kind is str:
        budget.spend(len(value) // budget.CHARS_PER_OPERATION)
        return value
    if kind is float:
        if value - value != 0:
            raise CelError(f"{value} is not a finite number", "JSON cannot hold it.")
        return value
    if depth >= limits.NESTING:
        raise CelError(f"the value is nested more than {limits.NESTING} deep", "Flatten it.")
    if isinstance(value, list):
        budget.spend(3 + len(value))
        return [_as_json(item, depth + 1) for item in value]
    if isinstance(value, dict):
        budget.spend(5 + 2 * len(value))
        if not all(isinstance(key, str) for key in value):
            raise CelError("a key of the map is not text", "The keys of a map are text.")
        return {_as_json(key, 0): _as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, int):
        return int(value)
    raise CelError(f"a {type_name(value)} is not a JSON value", "Convert it with string().")

"""Binds the values given at submission to the parameters that a pipeline declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import artifact, conform, from_text, is_artifact
from refloat.documents.fields import Problems
from refloat.expressions.python_values import is_pickle
from refloat.plan.functions import flatten
from refloat.plan.model import Origin, OutputType
from refloat.plan.terms import ABSENT


@dataclass
class Param:
    """A parameter as a pipeline declares it."""

    type: OutputType
    origin: Origin
    default: Json = ABSENT
    required: bool = False
    choices: list[Json] | None = None
    description: str = ""
    takes_pickles: bool = False
    """Whether it is a Python function's, which may be given a value that JSON cannot hold."""
    read: Callable[[Json], Json] | None = None
    """Converts a given value, in a format that has more types than `type` can say."""
    given: Json = None
    """The submitted value before it was converted. `bind` sets it."""


def bind(
    declared: Mapping[str, Param], given: Mapping[str, Json], problems: Problems
) -> dict[str, Json]:
    """The value of each parameter that is given or has a default. Null counts as not given."""
    for name in given:
        if name not in declared:
            fix = suggest(name, declared, "parameters")
            problems.add(
                Origin(path=f"params.{name[:100]}"), f"unknown parameter {quote(name)}", fix
            )
    bound = {}
    for name, param in declared.items():
        origin = param.origin.model_copy(update={"path": f"params.{name}"})
        param.given = given.get(name)
        if given.get(name) is not None:
            try:
                bound[name] = convert(given[name], param)
            except Invalid as error:
                problems.add(origin, f"the given value {error.message}", error.fix)
        elif param.default is not ABSENT:
            bound[name] = param.default
        elif param.required:
            problems.add(origin, "this parameter is required", f"Pass it: -p {name}=<{param.type}>")
    return bound


def convert(value: Json, param: Param) -> Json:
    """Convert a given value to the parameter's type. Raises Invalid if it does not fit."""
    if param.read:
        return param.read(value)
    if param.takes_pickles and is_pickle(value):
        return value
    if param.type == "path":
        if isinstance(value, str) and (value.startswith("/") or "://" in value):
            return artifact(value, {})
        fix = "Give a URI, an absolute path, or with -p the path of something that exists."
        if not all(map(is_artifact, flatten(value))):
            raise Invalid(f"{quote(value)} is not a path", fix)
        return value
    # Values from a command line are all text, so text is parsed as the declared type. For the type
    # `json`, text that does not parse stays a string, unless it begins like a list or a map.
    if isinstance(value, str):
        try:
            value = from_text(value, param.type)
        except Invalid:
            if param.type != "json" or value.lstrip().startswith(("[", "{")):
                raise
    value = conform(value, param.type)
    if param.choices and value not in param.choices:
        fix = suggest(str(value), [str(choice) for choice in param.choices], "allowed values")
        raise Invalid(f"{quote(value)} is not allowed", fix)
    return value

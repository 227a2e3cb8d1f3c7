"""Binds the values given at submission to the parameters that a pipeline declares."""

from collections.abc import Mapping
from dataclasses import dataclass

from refloat.model import Json
from refloat.plan import Origin
from refloat.problems import Invalid, quote, suggest
from refloat.reader import Problems
from refloat.terms import ABSENT
from refloat.values import ValueType, conform, from_text


@dataclass
class Param:
    type: ValueType
    line: int
    default: Json = ABSENT
    required: bool = False
    choices: list[Json] | None = None


def bind(
    declared: Mapping[str, Param], given: Mapping[str, Json], problems: Problems
) -> dict[str, Json]:
    """The value of each parameter that has one."""
    for name in given:
        if name not in declared:
            fix = suggest(name, declared, "parameters")
            problems.add(
                Origin(path=f"params.{name[:100]}"), f"unknown parameter {quote(name)}", fix
            )
    bound = {}
    for name, param in declared.items():
        origin = Origin(path=f"params.{name}", line=param.line)
        if given.get(name) is not None:
            try:
                bound[name] = _convert(given[name], param)
            except Invalid as error:
                problems.add(origin, f"the given value {error.message}", error.fix)
        elif param.default is not ABSENT:
            bound[name] = param.default
        elif param.required:
            problems.add(origin, "this parameter is required", f"Pass it: -p {name}=<{param.type}>")
    return bound


def _convert(value: Json, param: Param) -> Json:
    # A command line has only text. For `json`, text that does not try to be JSON is a string.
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

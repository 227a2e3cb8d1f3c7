"""Reads a component's declared inputs and outputs, and the values in KFP's compiled YAML."""

import re
from dataclasses import dataclass, field
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import quote
from refloat.common.values import ValueType, conform, to_text, whole_numbers
from refloat.documents import yaml_tree
from refloat.documents.fields import Place
from refloat.documents.yaml_tree import Scalar
from refloat.plan.model import Origin
from refloat_compiler.frontends.common.fields import entries, flag, text
from refloat_compiler.frontends.common.params import Param

RECOMPILE: Final = "Compile the pipeline again with kfp."
_TYPES: Final[dict[str, ValueType]] = {
    "STRING": "str",
    "NUMBER_INTEGER": "int",
    "NUMBER_DOUBLE": "float",
    "BOOLEAN": "bool",
    "LIST": "list",
    "STRUCT": "map",
    "TASK_FINAL_STATUS": "map",
    "TASK_CONFIG": "map",
}
_OLD_TYPES: Final[dict[str, ValueType]] = {"STRING": "str", "INT": "int", "DOUBLE": "float"}
_YAML_1_1_FLOAT: Final = re.compile(r"([-+]?[0-9]+\.[0-9]*|\.[0-9]+)([eE][-+][0-9]+)?")
_NAME: Final = re.compile(r"(?!\.\.?$)[^/\0]{1,200}")


@dataclass
class Artifact:
    type: Json
    optional: bool
    origin: Origin


@dataclass
class Definitions:
    """A component's declared inputs, or its declared outputs."""

    parameters: dict[str, Param] = field(default_factory=dict)
    artifacts: dict[str, Artifact] = field(default_factory=dict)
    task_configs: list[str] = field(default_factory=list)
    """The parameters that receive the task's own Kubernetes settings."""


@dataclass
class Dialect:
    """Reads values as the SDK meant them, which depends on whether the file is YAML or JSON.

    The SDK writes YAML 1.1, in which an unquoted `1e-3` is a string. In JSON it is a number.
    """

    is_json: bool

    def value(self, place: Place) -> Json:
        return place.value(self._meaning)

    def _meaning(self, scalar: Scalar) -> Json:
        value = yaml_tree.meaning(scalar)
        if isinstance(value, float) and not (
            self.is_json or _YAML_1_1_FLOAT.fullmatch(scalar.text)
        ):
            return scalar.text
        return value


def typed(value: Json, param: Param) -> Json:
    """Convert a value to its parameter's type.

    Every number in the IR is a double, so a whole one becomes an int unless a float is declared.
    """
    kind = "json" if param.type == "path" else param.type
    return to_text(whole_numbers(value)) if kind == "str" else conform(whole_numbers(value), kind)


def read_definitions(place: Place | None, dialect: Dialect) -> Definitions:
    definitions = Definitions()
    fields = place.fields(("parameters", "artifacts")) if place else {}
    for name, spec in _named(fields.get("parameters")).items():
        definitions.parameters[name] = _read_parameter(spec, dialect)
        if text(spec, "parameterType") == "TASK_CONFIG":
            definitions.task_configs.append(name)
    for name, spec in _named(fields.get("artifacts")).items():
        own = spec.fields(("artifactType", "isOptional", "isArtifactList", "description"))
        kind = dialect.value(own["artifactType"]) if "artifactType" in own else {}
        definitions.artifacts[name] = Artifact(kind, flag(spec, "isOptional"), spec.origin)
    return definitions


def _named(place: Place | None) -> dict[str, Place]:
    for name, spec in entries(place).items():
        if not _NAME.fullmatch(name):
            spec.problem(f"{quote(name)} cannot name a file", "Use letters, digits, _ and -.")
    return entries(place)


def _read_parameter(place: Place, dialect: Dialect) -> Param:
    known = ("parameterType", "type", "defaultValue", "isOptional", "description", "literals")
    fields = place.fields(known)
    kind = _TYPES.get(text(place, "parameterType")) or _OLD_TYPES.get(text(place, "type"))
    if kind is None:
        spelled = quote(text(place, "parameterType"))
        place.problem(f"a parameter of type {spelled} is not known", RECOMPILE)
    required = not flag(place, "isOptional") and "defaultValue" not in fields
    param = Param(kind or "json", place.origin, required=required)
    param.description = text(place, "description")
    if default := fields.get("defaultValue"):
        param.default = default.try_compute(lambda: typed(dialect.value(default), param))
    if "literals" in fields:
        param.choices = [whole_numbers(dialect.value(item)) for item in fields["literals"].items()]
    return param

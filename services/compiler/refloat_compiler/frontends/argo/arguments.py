"""Reads the arguments of a call, and binds them to the inputs of its template.

An input takes the caller's argument, or else its own value or default. An argument may be absent at
run time, when the step that gives it was skipped, so the choice is itself a term.
"""

from dataclasses import dataclass, field, replace
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat.documents.fields import Place, Problems
from refloat.plan.terms import ABSENT, Constant, FirstOf, Term, apply, text_operator
from refloat_compiler.frontends.argo.fields import parameter_text, read_fields, set_fields
from refloat_compiler.frontends.argo.functions import without_empty_fallback
from refloat_compiler.frontends.argo.locations import LOCATIONS, in_repository, read_location
from refloat_compiler.frontends.argo.scope import (
    UNKNOWN,
    Scope,
    as_json,
    as_variables,
    or_null,
    required,
)
from refloat_compiler.frontends.argo.surroundings import WHERE_CONFIG_MAPS_ARE
from refloat_compiler.frontends.argo.templates import Template
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, flag

_PARAMETER = ("name", "value", "default", "enum", "description", "valueFrom")
_ARTIFACT = (
    "name",
    "path",
    "from",
    "fromExpression",
    "subPath",
    "optional",
    "raw",
    "mode",
    "recurseMode",
    "archive",
    *LOCATIONS,
)
_MAY_BE_REFUSED: Final = {"from", "fromExpression", "oss", "hdfs", "artifactory", "plugin"}
INERT_IN_ARTIFACT: Final = ("archiveLogs", "artifactGC")


@dataclass
class Arguments:
    """The terms for a call's values, by `parameters.<name>` and `artifacts.<name>`."""

    terms: dict[str, Term] = field(default_factory=dict)
    raw: set[str] = field(default_factory=set)
    """The `raw` artifacts. Their terms give the text of a file, and not an artifact."""

    @property
    def as_inputs(self) -> dict[str, Term]:
        """The values under the names by which the template reads them."""
        terms = {"parameters.json": as_json(self.terms)} | self.terms
        return {f"inputs.{name}": term for name, term in terms.items()}


def read_arguments(
    places: dict[str, Place], scope: Scope, context: CompileContext, *, are_outputs: bool = False
) -> Arguments:
    """With `are_outputs`, the places are the outputs of a `steps` or a `dag` template."""
    arguments = Arguments()
    for name, place in places.items():
        is_artifact = name.startswith("artifacts.")
        fields = _fields(name, place, context, is_output=are_outputs)
        for kind in (kind for kind in LOCATIONS if are_outputs and kind in fields):
            context.note(
                fields.pop(kind), f"as in Argo, only a container's output goes to `{kind}`"
            )
        term = (
            read_artifact(fields, scope) if is_artifact else read_parameter(fields, scope, context)
        )
        # A source that has been refused is no reason to report a missing value as well.
        if term is None and is_artifact and set_fields(place).keys() & _MAY_BE_REFUSED:
            term = UNKNOWN
        if term is not None:
            arguments.terms[name] = term
        if "raw" in fields:
            arguments.raw.add(name)
    return arguments


def _fields(
    name: str, place: Place, context: CompileContext, *, is_output: bool = False
) -> dict[str, Place]:
    known, inert = (
        (_ARTIFACT, INERT_IN_ARTIFACT) if name.startswith("artifacts.") else (_PARAMETER, ())
    )
    if is_output:
        return read_fields(place, (*known, "globalName"), context, inert)
    return read_fields(place, known, context, (*inert, "globalName"))


def read_parameter(fields: dict[str, Place], scope: Scope, context: CompileContext) -> Term | None:
    """The term for a parameter's value with its defaults, or None if it has neither."""
    known = ("parameter", "expression", "configMapKeyRef", "supplied", "default")
    source = read_fields(fields.get("valueFrom"), known, context)
    options = [
        read_value(place, scope)
        for place in (fields.get("value"), source.get("parameter"))
        if place
    ]
    if "configMapKeyRef" in source and not options:
        options += _from_config_map(
            source["configMapKeyRef"], scope, has_default="default" in source
        )
    if "expression" in source:
        # Nil counts as no value, so the default applies.
        computed = FirstOf(options=[source["expression"].read(scope.expression) or ""])
        options.append(text_operator("go.print", computed))
    options += [
        read_value(each["default"], scope) for each in (source, fields) if "default" in each
    ]
    if not options or isinstance(options[0], str) or len(options) == 1:
        return options[0] if options else None
    return _with_defaults(options)


def _from_config_map(place: Place, scope: Scope, *, has_default: bool) -> list[Term]:
    """The value of a `configMapKeyRef`, or none if the default is to apply."""
    fields, around = place.fields(("name", "key", "optional")), scope.surroundings
    name, key = (scope.read_static(fields.get(each, place), str) for each in ("name", "key"))
    if around.makes_config_maps:
        message = "a ConfigMap is read when the run starts, and a step of this workflow makes one"
        place.problem(message, "Pass the value as that step's output, or read it in `env`.")
    if name is None or key is None or (data := around.config_map(name)) is ABSENT:
        return [UNKNOWN]
    around.context.note(place, "a parameter's ConfigMap is read once, when the run starts")
    if key in (data or {}):
        return [data[key]]
    if not has_default:
        what = f"there is no ConfigMap {quote(name)}"
        place.problem(f"{name} has no key {quote(key)}" if data else what, WHERE_CONFIG_MAPS_ARE)
    return [] if has_default else [UNKNOWN]


def read_artifact(fields: dict[str, Place], scope: Scope) -> Term | None:
    def one(text: str) -> Term:
        parts = list(scope.parts(text.strip(), raw=True))
        if len(parts) != 1 or isinstance(parts[0], str):
            raise Invalid(
                f"{quote(text)} is not an artifact",
                "Write {{steps.<step>.outputs.artifacts.<name>}}.",
            )
        return parts[0]

    if raw := fields.get("raw"):
        return scope.text_at(child(raw, "data") or raw)
    term = fields["from"].read(one) if "from" in fields else None
    term = fields["fromExpression"].read(scope.expression) if "fromExpression" in fields else term
    if term is None:
        if "subPath" in fields and fields.keys() & set(LOCATIONS):
            message = "as in Argo, `subPath` has no effect without `from`"
            scope.surroundings.context.note(fields["subPath"], message)
        return read_location(fields, scope)
    for kind in (kind for kind in LOCATIONS if kind in fields):
        message = f"as in Argo, `{kind}` has no effect beside `from`"
        scope.surroundings.context.note(fields[kind], message)
    if "subPath" in fields:
        return text_operator("below", term, scope.text_at(fields["subPath"]))
    return term


def bind_inputs(
    template: Template, given: Arguments, caller: Place, scope: Scope, context: CompileContext
) -> Arguments:
    """The value of each input of `template`. `scope` has the variables that a default may read."""
    bound = Arguments()
    for name, place in template.inputs.items():
        inner = scope.extended(as_variables(bound.as_inputs))
        read = _read_fallback if name in given.terms else _read_own
        own = read(name, place, inner, context)
        options = [each.terms[name] for each in (given, own) if name in each.terms]
        if name in (given if name in given.terms else own).raw:
            bound.raw.add(name)
        elif name in own.raw:
            options = options[:1]
        if name in bound.raw and not template.is_leaf:
            caller.problem(
                "a `raw` artifact cannot be passed through steps or a dag",
                "Give it to the container.",
            )
        if options and isinstance(options[0], str):
            bound.terms[name] = options[0]
        elif flag(place, "optional"):
            # A missing optional input is null. If it were absent, an input with the same name in a
            # calling template would show through, because calls are inline.
            bound.terms[name] = or_null(FirstOf(options=options))
        elif options:
            bound.terms[name] = required(_with_defaults(options), f"inputs.{name}")
        else:
            caller.problem(f"{template.name} needs inputs.{name}", "Give it under `arguments`.")
            bound.terms[name] = Constant(value=None)
        location = template.fields.get("archiveLocation")
        if (
            location
            and name.startswith("artifacts.")
            and (to := in_repository(location, inner, "", {}))
        ):
            bound.terms[name] = apply("relocated", bound.terms[name], to)
    return bound


def _read_own(name: str, place: Place, scope: Scope, context: CompileContext) -> Arguments:
    return read_arguments({name: place}, scope, context)


def _read_fallback(name: str, place: Place, scope: Scope, context: CompileContext) -> Arguments:
    """An input's own value, for when its argument turns out to be absent.

    Argo never looks at a value that an argument replaces, so one that cannot be read is dropped.
    """
    _fields(name, place, context)
    own = _read_own(name, replace(place, problems=(faults := Problems())), scope, context)
    return Arguments() if faults else own


def read_value(place: Place, scope: Scope) -> Term:
    """The value of a parameter, which is always text."""
    if place.is_list or place.is_mapping:
        return text_operator("go.json", scope.structure(place))
    return parameter_text(place) or scope.text_at(place)


def _with_defaults(options: list[Term]) -> FirstOf:
    return FirstOf(options=[*map(without_empty_fallback, options[:-1]), *options[-1:]])

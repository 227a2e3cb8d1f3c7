"""Reads the arguments of a call, and binds them to the inputs of its template.

An input takes the caller's argument, or else its own value or default. An argument may be absent at
run time, when the step that gives it was skipped, so the choice is itself a term.
"""

from dataclasses import dataclass, field

from refloat.common.problems import Invalid, quote
from refloat.documents.fields import Place
from refloat.plan.terms import Constant, FirstOf, Term, text_operator
from refloat_compiler.frontends.argo.fields import parameter_text, read_fields
from refloat_compiler.frontends.argo.functions import without_empty_fallback
from refloat_compiler.frontends.argo.scope import Scope, as_json, as_variables, or_null, required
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
)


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


def read_arguments(places: dict[str, Place], scope: Scope, context: CompileContext) -> Arguments:
    arguments = Arguments()
    for name, place in places.items():
        is_artifact = name.startswith("artifacts.")
        fields = read_fields(place, _ARTIFACT if is_artifact else _PARAMETER, context)
        term = (
            read_artifact(fields, scope) if is_artifact else read_parameter(fields, scope, context)
        )
        if term is not None:
            arguments.terms[name] = term
        if "raw" in fields:
            arguments.raw.add(name)
    return arguments


def read_parameter(fields: dict[str, Place], scope: Scope, context: CompileContext) -> Term | None:
    """The term for a parameter's value with its defaults, or None if it has neither."""
    source = read_fields(fields.get("valueFrom"), ("parameter", "expression", "default"), context)
    options = [
        read_value(place, scope)
        for place in (fields.get("value"), source.get("parameter"))
        if place
    ]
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
    if term is not None and "subPath" in fields:
        return text_operator("below", term, scope.text_at(fields["subPath"]))
    return term


def bind_inputs(
    template: Template, given: Arguments, caller: Place, scope: Scope, context: CompileContext
) -> Arguments:
    """The value of each input of `template`. `scope` has the variables that a default may read."""
    bound = Arguments()
    for name, place in template.inputs.items():
        own = read_arguments({name: place}, scope.extended(as_variables(bound.as_inputs)), context)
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
    return bound


def read_value(place: Place, scope: Scope) -> Term:
    """The value of a parameter, which is always text."""
    if place.is_list or place.is_mapping:
        return text_operator("go.json", scope.structure(place))
    return parameter_text(place) or scope.text_at(place)


def _with_defaults(options: list[Term]) -> FirstOf:
    return FirstOf(options=[*map(without_empty_fallback, options[:-1]), *options[-1:]])

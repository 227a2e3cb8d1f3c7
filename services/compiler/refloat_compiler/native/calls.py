"""The `params` of a task that is a group, or another pipeline."""

from dataclasses import replace
from functools import partial

from refloat.document import Scalar
from refloat.model import Json
from refloat.problems import quote, suggest
from refloat.reader import Place, Problems
from refloat.terms import ABSENT, Constant, Convert, Term
from refloat_compiler.native.names import named_entries
from refloat_compiler.native.templates import OPEN, Scope
from refloat_compiler.params import convert
from refloat_compiler.submission import Interface, Source


def group_params(place: Place | None, scope: Scope) -> tuple[dict[str, Term], Scope]:
    """The group's inputs, and the scope in which its tasks have them as parameters too."""
    inputs = {name: scope.structure(each) for name, each in named_entries(place).items()}
    values = {name: scope.value_of(term) for name, term in inputs.items()}
    known = {name: value for name, value in (scope.params | values).items() if value is not ABSENT}
    paths = [("params", name) for name, term in inputs.items() if scope.reads_path(term)]
    inner = scope.extended({"params": dict.fromkeys(inputs)}, paths)
    inner = inner.holding({("params", name): each for name, each in named_entries(place).items()})
    return inputs, replace(inner, params=known, unknown={*scope.unknown, *inputs} - known.keys())


def include(fields: dict[str, Place], scope: Scope, source: Source) -> Interface | None:
    """This comes before the task's siblings are read, since they need to know its outputs."""
    place, given = fields["pipeline"], named_entries(fields.get("params"))
    if (name := place.text()) is None:
        return None
    if OPEN in name:
        place.problem("a pipeline's path cannot be computed", "Use `when` to choose between two.")
        return None
    callee = source.include(place, name, {key: _known(each, scope) for key, each in given.items()})
    if callee and (callee.deadline or callee.parallelism):
        message = f"{name} sets a deadline or a parallelism, which only a whole run can have"
        place.problem(message, "Move it to the main pipeline.")
    return callee


def arguments(task: Place, place: Place | None, callee: Interface, scope: Scope) -> dict[str, Term]:
    given, inputs = named_entries(place), dict[str, Term]()
    for name in given.keys() - callee.params.keys():
        given[name].problem(
            f"unknown parameter {quote(name)}", suggest(name, callee.params, "parameters")
        )
    for name, param in callee.params.items():
        if name not in given or given[name].is_null:
            if param.default is not ABSENT:
                inputs[name] = Constant(value=param.default)
            elif param.required:
                task.problem(f"the parameter {quote(name)} is required", "Give it under `params`.")
            continue
        term, value = scope.structure(given[name]), _known(given[name], scope)
        if value is not ABSENT and not (param.type == "str" and not isinstance(value, str)):
            inputs[name] = Constant(value=given[name].attempt(partial(convert, value, param)))
        elif param.type == "path":
            inputs[name] = term
        else:
            inputs[name] = Convert(term=term, to=param.type)
    return inputs


def _known(place: Place, scope: Scope) -> Json:
    """A plain value is given as it was spelled, as on the command line."""
    if isinstance(place.tree, Scalar) and OPEN not in place.tree.text:
        return None if place.is_null else place.tree.text
    unheard = replace(place, problems=Problems())  # It may read siblings that are not known yet.
    term = scope.structure(unheard)
    return ABSENT if unheard.problems else scope.value_of(term)

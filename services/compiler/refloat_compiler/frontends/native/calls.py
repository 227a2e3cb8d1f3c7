"""Reads what a task passes to a group, or to another pipeline that it names.

A group gets its `params` in addition to everything in the scope around it. Another pipeline sees
only its own parameters, and the settings and files that it inherits.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.common.problems import Invalid, quote, suggest
from refloat.common.values import to_text
from refloat.documents.fields import Place, Problems
from refloat.documents.yaml_tree import Scalar
from refloat.plan.model import Call, Generated, NodeSpec
from refloat.plan.terms import ABSENT, Constant, Convert, Term, addresses
from refloat_compiler.frontends.common.context import Inherited, Interface
from refloat_compiler.frontends.common.fields import make_place
from refloat_compiler.frontends.common.params import convert
from refloat_compiler.frontends.native.files import FileLists
from refloat_compiler.frontends.native.names import named_entries
from refloat_compiler.frontends.native.scope import OPEN, Scope
from refloat_compiler.frontends.native.settings import Settings

_PASSED_UNMERGED: Final = ("image", "pod", "checkpoint", "interruptible", "cache", "pool", "reuse")
"""The settings that another pipeline inherits as they are. `retry` and `timeout` are not listed,
because they are set on the calling node, and so reach a pipeline of any format."""


def group_params(place: Place | None, scope: Scope) -> tuple[dict[str, Term], Scope]:
    """The inputs of a group's node, and a scope in which its tasks read them as `params`."""
    inputs = {name: scope.structure(each) for name, each in named_entries(place).items()}
    values = {name: scope.static_value(term) for name, term in inputs.items()}
    known = {name: value for name, value in (scope.params | values).items() if value is not ABSENT}
    paths = [("params", name) for name, term in inputs.items() if scope.reads_path(term)]
    inner = scope.extended({"params": dict.fromkeys(inputs)}, paths)
    inner = inner.with_spellings(
        {("params", name): each for name, each in named_entries(place).items()}
    )
    return inputs, replace(inner, params=known, unknown={*scope.unknown, *inputs} - known.keys())


def include(
    fields: dict[str, Place], scope: Scope, settings: Settings, files: FileLists
) -> Interface | None:
    """Compile the pipeline that a task names, and return its interface.

    This is done before any node of the graph is built, because the task's siblings must know its
    outputs.
    """
    place, given = fields["pipeline"], named_entries(fields.get("params"))
    if (name := place.text()) is None:
        return None
    if OPEN in name:
        place.problem("a pipeline's path cannot be computed", "Use `when` to choose between two.")
        return None
    source = files.source
    passed, unknown = _passed_settings(settings, scope)
    inherited = Inherited(passed, files.select(settings.files))
    values = {key: _static_argument(each, scope) for key, each in given.items()}
    callee = source.include(place, name, values, inherited)
    if callee is None:
        return None
    if not callee.inherits:  # Of all the settings, only the pool reaches its tasks.
        unknown = []
        if "pool" in passed:
            _with_params_filled_in(settings.latest["pool"], scope, unknown)
    for each in unknown:
        fix = "Pass the value under `params`, and write the setting in that file."
        each.problem(f"this reaches the tasks of {name}, which cannot read its value", fix)
    if not callee.inherits:
        unused = passed.keys() - {"image", "pool"} | ({"files"} if inherited.files else set())
        if "files" in fields:
            fields["files"].problem(f"the format of {name} has no `files`", "Remove them.")
        elif unused:
            listed = ", ".join(f"`{key}`" for key in sorted(unused))
            source.context.note(place, f"{name} runs as its own format says, without {listed}")
    if callee.deadline or callee.parallelism:
        message = f"{name} sets a deadline or a parallelism, which only a whole run can have"
        place.problem(message, "Move it to the main pipeline.")
    return callee


def generated_call(
    fields: dict[str, Place], scope: Scope, settings: Settings, files: FileLists
) -> NodeSpec:
    """The node for a `pipeline_from`, whose graph is compiled when its source is there."""
    place = fields["pipeline_from"]
    if place.is_mapping or place.is_list or OPEN not in (place.text() or ""):
        fix = "Write ${{ tasks.<name>.outputs.<name> }}. For a file, use `pipeline`."
        place.problem("this must be an expression that gives a pipeline's text", fix)
    passed, unknown = _passed_settings(settings, scope)
    for each in unknown:
        fix = "Pass the value under `params`, and write the setting in that pipeline."
        each.problem("this reaches the tasks of a generated pipeline, which cannot read it", fix)
    inherited = Generated(
        settings={name: each.value() for name, each in passed.items()},
        files=sorted(files.select(settings.files).keys() & files.source.context.files.keys()),
    )
    given = scope.structure(fields["params"]) if "params" in fields else Constant(value={})
    inputs = {"source": scope.structure(place), "params": given}
    return NodeSpec(inputs=inputs, body=Call(graph="", generated=inherited))


def _passed_settings(settings: Settings, scope: Scope) -> tuple[dict[str, Place], list[Place]]:
    """The settings that another pipeline inherits, and the parts of them that it cannot read."""
    unknown: list[Place] = []
    passed: dict[str, Place] = {
        key: settings.latest[key] for key in _PASSED_UNMERGED if key in settings.latest
    }
    for key, merged in (("env", settings.env), ("resources", settings.resources)):
        passed |= {key: make_place(settings.latest[key], merged)} if merged else {}
    if packages := [each for listed in settings.packages for each in listed.one_or_more()]:
        passed["packages"] = make_place(settings.latest["packages"], packages)
    filled = {key: _with_params_filled_in(each, scope, unknown) for key, each in passed.items()}
    return filled, unknown


def arguments(task: Place, place: Place | None, callee: Interface, scope: Scope) -> dict[str, Term]:
    """The inputs of the node that calls `callee`: a term for each parameter, of its type."""
    given = named_entries(place)
    inputs: dict[str, Term] = {}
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
        term, value = scope.structure(given[name]), _static_argument(given[name], scope)
        if param.type == "path" and scope.reads_path(term):
            # This stays a reference, because the value changes when the run stores the data.
            inputs[name] = term
        elif value is not ABSENT and not (param.type == "str" and not isinstance(value, str)):
            inputs[name] = Constant(value=given[name].try_compute(partial(convert, value, param)))
        elif param.type == "path":
            inputs[name] = term
        else:
            inputs[name] = Convert(term=term, to=param.type)
    return inputs


def _with_params_filled_in(place: Place, scope: Scope, unknown: list[Place]) -> Place:
    """A setting with the caller's parameters filled in, since the callee cannot read them.

    An expression that reads only `run` is kept, because it means the same in the callee. A scalar
    with any other expression that is not static, or that reads a path, is added to `unknown`.
    """
    if place.is_mapping:
        return make_place(
            place,
            {
                k: _with_params_filled_in(each, scope, unknown)
                for k, each in place.entries().items()
            },
        )
    if place.is_list:
        return make_place(
            place, [_with_params_filled_in(each, scope, unknown) for each in place.items()]
        )
    if OPEN not in (text := place.text() or ""):
        return place
    parts = []
    with suppress(Invalid):
        for written, term in scope.parse(text):
            if {address[0] for address in addresses(term)} == {"run"}:
                parts.append(f"{OPEN} {written} }}}}")
            elif (value := scope.static_value(term)) is ABSENT or scope.reads_path(term):
                break
            else:
                # Escape any `${{` in the value, because the callee parses this text again.
                parts.append(to_text(value).replace(OPEN, f"{OPEN} '{OPEN}' }}}}"))
        else:
            return make_place(place, "".join(parts))
    unknown.append(place)
    return make_place(place, "")


def _static_argument(place: Place, scope: Scope) -> Json:
    """An argument's value, or ABSENT. A plain scalar stays text, as on the command line."""
    if isinstance(place.tree, Scalar) and OPEN not in place.tree.text:
        return None if place.is_null else place.tree.text
    # The argument may read siblings that are not in scope yet, so problems are dropped here.
    # `arguments` reads it again, and reports them.
    silenced = replace(place, problems=Problems())
    term = scope.structure(silenced)
    return ABSENT if silenced.problems else scope.static_value(term)

"""Reads a task that has a `call` as a Python step: its arguments, its code and its packages."""

import ast
import re
import sys
from typing import Final

from refloat.common.problems import quote, suggest
from refloat.documents.fields import Place
from refloat.plan.codebase import strings_in
from refloat.plan.model import ARGUMENT, Output, Task
from refloat.reach.modules import Module
from refloat.reach.statements import Reference
from refloat_compiler.frontends.common.context import Source
from refloat_compiler.frontends.common.packages import read_packages
from refloat_compiler.frontends.common.steps import make_step
from refloat_compiler.frontends.native.python_notes import PythonNotes
from refloat_compiler.frontends.native.scope import NodeInputs
from refloat_compiler.frontends.native.settings import Settings

RESULT: Final = "result"
_CALL: Final = re.compile(r"[^\s./:]+(\.[^\s./:]+)*:\w+")


def read_step(
    task: Task,
    fields: dict[str, Place],
    settings: Settings,
    inputs: NodeInputs,
    source: Source,
    notes: PythonNotes,
) -> None:
    """Make a Python step of `task`, which has its settings already."""
    context, place = source.context, fields["call"]
    arguments = fields["with"].entries() if "with" in fields else {}
    terms = {name: inputs.scope.structure(each) for name, each in arguments.items()}
    inputs.terms |= {ARGUMENT + name: term for name, term in terms.items()}
    # Any argument may hold artifacts, and a step reads each as a local file.
    task.artifacts = [*task.artifacts, *(ARGUMENT + name for name in terms)]
    task.imports = task.artifacts
    task.outputs = {RESULT: Output(type="json")}
    packages = read_packages(settings.packages, context)
    if not _CALL.fullmatch(call := place.text() or ""):
        place.problem(f"{quote(call)} does not name a function", 'Write "package.module:function".')
        return
    if not notes.is_traced:
        _check_call(place, call, arguments, source, may_be_installed=bool(packages or task.image))
    given = {
        text for term in terms.values() for text in strings_in(inputs.scope.static_value(term))
    }
    plans = place.path.removesuffix(".call") in notes.plans
    step = make_step(task, call, packages, context, plans=plans, given=given)
    patterns = (each.text() or "" for listed in settings.files for each in listed.one_or_more())
    step.without = [text for text in patterns if text.startswith("!")]
    if task.image is None and context.needs_image:
        task.image = f"python:{context.code.codebase.python}"
        task.origins["image"] = place.origin


def _check_call(
    place: Place, call: str, arguments: dict[str, Place], source: Source, *, may_be_installed: bool
) -> None:
    """Report what Python would, as far as the source of the codebase shows it."""
    code = source.context.code
    dotted, _, name = call.partition(":")
    module, top = code.modules.named(dotted), dotted.partition(".")[0]
    if module is None:
        if code.modules.named(top) or not (may_be_installed or top in sys.stdlib_module_names):
            roots = "|".join(re.escape(f"{root}/") for root in code.codebase.roots)
            files = (
                re.sub(f"^({roots})|(/__init__)?\\.py$", "", each) for each in code.modules.files
            )
            fix = suggest(dotted, [each.replace("/", ".") for each in files], "modules")
            fix += " For a library's function, name the library under `packages`."
            place.problem(f"the codebase has no module {quote(dotted)}", fix)
        return
    # A newer Python than this one may well accept the file.
    if module.error and code.codebase.python == "{}.{}".format(*sys.version_info):
        where = f"{module.path}:{module.error.lineno}"
        place.problem(f"{where}: SyntaxError: {module.error.msg}", "Correct that line.")
    path = dotted.split(".")
    found = code.modules.resolve(Module(""), Reference((*path, name), 0, len(path)))
    binders = [each.node for _, each, _ in found.statements if not each.is_import]
    if not (binders or found.whole or len(found.statements) or module.is_opaque):
        functions = [key for key, each in module.binders.items() if each[-1].is_definition]
        place.problem(
            f"{module.path} has no function {quote(name)}", suggest(name, functions, "functions")
        )
    match binders:
        case [
            ast.FunctionDef(decorator_list=[]) | ast.AsyncFunctionDef(decorator_list=[]) as function
        ]:
            _check_arguments(place, name, function.args, arguments)


def _check_arguments(
    place: Place, name: str, taken: ast.arguments, given: dict[str, Place]
) -> None:
    positional = [each.arg for each in (*taken.posonlyargs, *taken.args)]
    keywords = dict(zip((each.arg for each in taken.kwonlyargs), taken.kw_defaults, strict=True))
    known = [*positional, *keywords, *([taken.vararg.arg] if taken.vararg else [])]
    unknown = [] if taken.kwarg else [key for key in given if key not in known]
    for key in unknown:
        given[key].problem(
            f"{name} has no parameter {quote(key)}", suggest(key, known, "parameters")
        )
    required = positional[: len(positional) - len(taken.defaults)]
    required += (key for key, default in keywords.items() if default is None)
    for key in (key for key in required if key not in given and not unknown):
        place.problem(f"{name} needs the argument {quote(key)}", "Give it under `with`.")

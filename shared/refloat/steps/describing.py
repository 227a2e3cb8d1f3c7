"""Describes a pipeline for the client: its source, and what its steps need besides the codebase.

The client calls `describe` for a function that it is given. For a file it runs `main` in another
process, with the Python that will run the steps.
"""

from __future__ import annotations

import importlib.util
import inspect
import json
import os
import sys
import tempfile
import tokenize
from traceback import walk_stack
from types import CodeType, FrameType, ModuleType
from typing import Any

from refloat.steps import notebooks, scripts
from refloat.steps.changes import Change, body_of, changes_in
from refloat.steps.decorators import Definition, definition_of
from refloat.steps.errors import Mistake, is_users, suggest, summary, users_frames
from refloat.steps.notebooks import NOTEBOOK
from refloat.steps.sources import write_source
from refloat.steps.tracing import Trace

loading: list[dict[str, Any]] = []
"""While `main` imports a file, this holds the request."""


class Described(BaseException):
    """Ends the import of a file that calls `refloat.run` at its top level."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description


def module_name(file: str) -> tuple[str, str]:
    """The name under which a file is imported, and the folder that must be on the path for that."""
    folder, name = os.path.split(os.path.abspath(file).removesuffix(".py"))
    if "." in name:
        raise Mistake(
            f"{name}.py cannot be imported, as its name has a dot", "Rename it.", (file, 1)
        )
    parts = [] if name == "__init__" else [name]
    while os.path.isfile(os.path.join(folder, "__init__.py")) and folder != os.sep:
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    return ".".join(parts), folder


def main_file() -> str | None:
    """The script that is running, or None in a notebook or at a prompt."""
    variables = vars(sys.modules["__main__"])
    file = variables.get("__file__")
    return file if file and os.path.isfile(file) and "get_ipython" not in variables else None


def main_name() -> str:
    """The name under which steps import `__main__`."""
    if not (file := main_file()):
        return NOTEBOOK
    name = module_name(file)[0]
    return name if name != "__main__" else NOTEBOOK


def describe(
    definition: Definition,
    given: dict[str, Any],
    folder: str,
    scratch: str,
    caller: FrameType | None,
    *,
    keeps_text: bool,
) -> dict[str, Any]:
    """Trace a pipeline. `caller` is the frame that submits it, and the answer is plain JSON.

    `modules` has the text of each module that steps import in place of a file, by the file's path.
    `changed` has the files and variables of other modules that this process has changed.
    """
    trace = Trace(folder, scratch, main := main_name())
    source = write_source(definition, given, trace, keeps_text=keeps_text)
    modules, is_as_saved = {}, main != NOTEBOOK or not trace.of_main
    frames = [each for each, _ in walk_stack(caller)] if caller else []
    frames = [each for each in frames if is_users(each.f_code.co_filename)]
    changes = [change for frame in frames for change in _changes_so_far(frame)]
    if main == NOTEBOOK:
        changes += notebooks.changes_by_cells(vars(sys.modules["__main__"]))
    if main == NOTEBOOK and trace.of_main:
        found = notebooks.Definitions(vars(sys.modules["__main__"]), set())
        for name in sorted(trace.of_main):
            found.add(name)
        found.add_class_changes(each for each in changes if each.module == "__main__")
        header = "from __future__ import annotations"
        modules[os.path.join(folder, f"{NOTEBOOK}.py")] = "\n\n".join([header, *found.statements])
    for frame in frames:  # Each module that is still being executed would start the run again.
        file, variables = frame.f_code.co_filename, frame.f_globals
        is_main = variables.get("__name__") == "__main__"
        is_module = frame.f_code.co_name == "<module>" and "__file__" in variables
        if is_module and os.path.isfile(file) and not (is_main and main == NOTEBOOK):
            needed = {name for name, each in variables.items() if definition_of(each)}
            needed = trace.of_main if is_main else needed
            with tokenize.open(file) as stream:
                script = scripts.importable(
                    stream.read(), frame.f_lineno, variables, needed, changes
                )
            modules[os.path.abspath(file)], changes = script.text, script.changes
            is_as_saved &= script.is_as_saved
    lost = [each for each in changes if each.module != "__main__"]
    return {
        "name": definition.name,
        "source": source,
        "given": trace.given,
        "names": sorted(trace.names),
        "modules": modules,
        "changed": sorted({(sys.modules[each.module].__file__, each.name) for each in lost}),
        "is_as_saved": is_as_saved and not lost,
        "main": main,
        "path": [os.path.abspath(each) for each in sys.path],
        "version": "{}.{}".format(*sys.version_info),
    }


def _changes_so_far(frame: FrameType) -> list[Change]:
    """What a function that is starting the run has changed before this line."""
    found = changes_in(body_of(frame.f_code), frame.f_globals | dict(frame.f_locals))
    return [each for each in found if each.line < frame.f_lineno and frame.f_code.co_name[0] != "<"]


def problem_of(error: BaseException) -> dict[str, Any]:
    """An exception in the user's code as a problem, at the innermost of the user's lines."""
    frames = [each for each in users_frames(error) if each.filename != "<string>"]
    file, line = (frames[-1].filename, frames[-1].lineno) if frames else (None, None)
    message, fix = summary(error), ""
    if isinstance(error, Mistake):
        message, fix, (file, line) = error.message, error.fix, error.place or (file, line)
    elif isinstance(error, SyntaxError):
        message, file, line = f"SyntaxError: {error.msg}", error.filename, error.lineno
    elif isinstance(error, ModuleNotFoundError):
        fix = f"Install it for {sys.executable}, or import it inside the task that needs it."
    elif isinstance(error, SystemExit):
        message = "the file exits while it is imported"
        fix = 'Put what the script does under `if __name__ == "__main__":`.'
    return {"file": file, "line": line, "message": message, "fix": fix}


def describe_loaded(variables: dict[str, Any], default: object, caller: FrameType | None) -> Any:
    """Describe the pipeline that `main` was asked for, or return None if the file has none."""
    request = loading[0]
    found = {name: each for name, value in variables.items() if (each := definition_of(value))}
    if "flytekit" in sys.modules and not (found or definition_of(default)):
        return _flyte("describing").describe(variables, default, request)
    if not (found or default):
        return None
    place = request["file"], 0
    if name := request["name"]:
        if name not in found:
            raise Mistake(
                f"there is no pipeline {name!r}", suggest(name, found, "pipelines"), place
            )
        definition = found[name]
    else:
        definition = definition_of(default) or _only_one(found, variables["__name__"], place)
    folder = os.path.dirname(request["file"])
    return describe(definition, {}, folder, request["scratch"], caller, keeps_text=False)


def _flyte(name: str) -> Any:
    """The client imports this module too, and must not need flytekit for that."""
    return importlib.import_module(f"refloat.steps.flyte.{name}")


class _WatchesFlytekit:
    """Starts to record lines as soon as the user's code imports flytekit, in whichever module."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "flytekit":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _flyte("places").watch())
            tempfile.tempdir = loading[0]["scratch"]  # flytekit removes none of its folders.
        return spec


def _only_one(found: dict[str, Definition], module: str, place: tuple[str, int]) -> Definition:
    """The pipeline that no other calls. One that the file defines wins over one that it imports."""
    pipelines = {name: each for name, each in found.items() if each.is_pipeline} or found
    own = {name: each for name, each in pipelines.items() if each.module == module} or pipelines
    called: set[str] = set()
    for name, each in own.items():
        codes = [inspect.unwrap(each.function).__code__] if each.is_pipeline else []
        for code in codes:
            called |= set(code.co_names) - {name}
            codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
    if len(names := [name for name in own if name not in called] or list(own)) > 1:
        fix = f"Choose one, as {os.path.basename(place[0])}:{names[-1]}"
        raise Mistake(f"there are several pipelines: {', '.join(names)}", fix, place)
    return own[names[0]]


def main(file: str) -> int:
    with open(file, encoding="utf-8") as stream:
        loading.append(request := json.load(stream))
    sys.dont_write_bytecode = True
    sys.argv = [request["file"]]
    sys.meta_path.insert(0, _WatchesFlytekit())
    try:
        name, root = module_name(request["file"])
        sys.path[:0] = dict.fromkeys([root, *request["roots"], os.path.dirname(request["file"])])
        module: ModuleType = importlib.import_module(name)
        if os.path.realpath(vars(module).get("__file__", "")) != os.path.realpath(request["file"]):
            raise Mistake(f"Python has a module {name} of its own", "Rename the file.")
        answer = describe_loaded(vars(module), None, None)
    except Described as described:
        answer = described.description
    except (Exception, SystemExit) as error:
        answer = {"problem": problem_of(error)}
    with open(request["answer"], "w", encoding="utf-8") as stream:
        json.dump(answer, stream)
    return 0

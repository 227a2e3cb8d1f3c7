"""Runs one step: imports its function, calls it, and writes its result or its failure.

The executor describes the step in a JSON file, beside the folders `codebase` and `library`. See
its attempts/step_files.py.
"""

from __future__ import annotations

import json
import os
import sys

from refloat.steps import values
from refloat.steps.decorators import definition_of
from refloat.steps.errors import Fatal
from refloat.steps.guard import Guard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_NOT_BY_KEYWORD = 0x04
"""The flag of a function's code that says that it takes `*args`."""


def main(file: str) -> int:
    with open(file, encoding="utf-8") as stream:
        step = json.load(stream)
    work = os.path.dirname(file)
    codebase = os.path.join(work, "codebase")
    try:
        if step["install"]:
            from refloat.steps.packages import install_and_restart

            install_and_restart(step, file)
        _enter(step, codebase, os.path.join(work, "library"))
        if not step["flyte"]:
            _run(step, codebase)
        elif failure := _run_flyte_task(step, codebase):
            return _fail(step, codebase, *failure)
    except BaseException as error:
        return _fail(step, codebase, error, False)
    return 0


def _fail(step: dict[str, Any], codebase: str, error: BaseException, is_fatal: bool) -> int:
    from refloat.steps.failures import declare, post_mortem

    declare(error, codebase, is_fatal=is_fatal)
    if step.get("debugger"):
        post_mortem(error)
    return 1


def _run_flyte_task(step: dict[str, Any], codebase: str) -> Any:
    import tempfile

    # flytekit removes none of the temporary folders that it makes as it starts.
    tempfile.tempdir = os.path.dirname(codebase)
    running = __import__("refloat.steps.flyte.running", fromlist=["run"])
    guard = Guard(codebase, step["roots"], step["named_folders"])
    failure = running.run(step, codebase)
    guard.finish()
    return failure


def _enter(step: dict[str, Any], codebase: str, library: str) -> None:
    """Make this process, and those that the step starts, import the codebase's copy."""
    roots = [os.path.normpath(os.path.join(codebase, root)) for root in step["roots"]]
    # An image may have all of Refloat, whose client a step can then use.
    installed = (os.path.join(folder, "refloat") for folder in sys.path)
    sys.modules["refloat"].__path__.extend(filter(os.path.isdir, installed))
    sys.path[:0] = roots
    sys.path.append(library)
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*roots, *inherited, library])
    os.chdir(os.path.join(codebase, step["folder"]))
    sys.argv[:] = [step["call"]]


def _run(step: dict[str, Any], codebase: str) -> None:
    guard = Guard(codebase, step["roots"], step["named_folders"])
    function, outputs = find(step["call"]), os.environ["REFLOAT_OUTPUTS"]
    folder, modules = os.path.join(outputs, ".values"), {"__main__": step["main"]}
    arguments = values.decode(step["arguments"], modules, lambda artifact: artifact["uri"])
    args, kwargs = _split(function, arguments)
    if step["plans"]:
        from refloat.steps.sources import plan

        result = plan(function, args, kwargs, codebase, folder)
        guard.finish()
    else:
        if step.get("debugger") == "at-start":
            import pdb
            from functools import partial

            function = partial(pdb.runcall, function)
        value = function(*args, **kwargs)
        if hasattr(type(value), "cr_await"):
            import asyncio

            value = asyncio.run(value)
        guard.finish()
        result = _encode(value, step["call"].rpartition(":")[2], folder, step["code"])
    with open(os.path.join(outputs, "result"), "w", encoding="utf-8") as stream:
        stream.write(json.dumps(result))


def _encode(value: Any, name: str, folder: str, code: str) -> Any:
    try:
        return values.encode(value, folder, code)
    except Exception as error:
        from refloat.steps.pickles import Unpicklable

        if isinstance(error, Unpicklable):
            raise Fatal(f"{name} returned {error}. Return its data, or a Path.") from None
        raise


def find(call: str) -> Callable[..., Any]:
    module, _, name = call.partition(":")
    __import__(module)
    if (found := getattr(sys.modules[module], name, None)) is None or not callable(found):
        raise Fatal(f"the module {module} has no function {name}")
    definition = definition_of(found)
    return definition.function if definition else found


def _split(function: Any, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every argument comes by its name. Return those that the function takes only by position."""
    code = getattr(function, "__code__", None)
    if code and not (code.co_posonlyargcount or code.co_flags & _NOT_BY_KEYWORD):
        return [], arguments
    import inspect

    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return [], arguments
    args, kwargs = [], dict(arguments)
    has_rest = any(p.kind is p.VAR_POSITIONAL and p.name in kwargs for p in parameters)
    for each in parameters:
        if each.kind is each.VAR_POSITIONAL:
            args += kwargs.pop(each.name, [])
        elif each.kind is each.POSITIONAL_ONLY or (
            has_rest and each.kind is each.POSITIONAL_OR_KEYWORD
        ):
            if each.name not in kwargs and each.default is each.empty:
                break
            args.append(kwargs.pop(each.name, each.default))
    return args, kwargs

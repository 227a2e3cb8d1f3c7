"""Makes a fork server's child look like a Python that has just started, and runs the attempt."""

from __future__ import annotations

import os
import runpy
import sys
import tempfile
import types
from typing import Any

from refloat.steps.workers import namespaces
from refloat.steps.workers.prepared import Prepared
from refloat.steps.workers.programs import KFP_EXECUTOR


def exit_code(status: int) -> int:
    """The code, or minus the signal. Python 3.8 has no function for this."""
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def run(prepared: Prepared, request: dict[str, Any], log: int, client: int) -> int:
    """The request has the fields of a `Program`, and `argv`, `env`, `cwd`, `folder` and `joins`."""
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if request["joins"]:
        namespaces.join(client)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    if (
        prepared.obstacle
        or _hides_a_module(request["roots"])
        or prepared.observed.would_differ(request["cwd_at_import"])
    ):
        os.execvp(request["argv"][0], request["argv"])
    if request["then"]:
        namespaces.go_on_in_a_child(request["then"])
    os.environ.update(request["variables"])
    prepared.repeat(request["folder"], request["cwd_at_import"])
    sys.argv = prepared.observed.arguments
    if request["kind"] != "kfp":
        sys.orig_argv = request["argv"]
    try:
        _run_program(request["kind"], request["argv"][request["first"] :])
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _hides_a_module(roots: list[str]) -> bool:
    """Whether a new Python would import a file of the user's in place of what is loaded here."""
    found = (
        os.path.join(root, name)
        for root in filter(os.path.isdir, roots)
        for name in os.listdir(root)
    )
    return any(
        os.path.splitext(os.path.basename(path))[0] in sys.modules
        and (path.endswith(".py") or os.path.isfile(os.path.join(path, "__init__.py")))
        for path in found
    )


def _run_program(kind: str, arguments: list[str]) -> None:
    # With a module of its own, the program's files are closed at the exit, as they would be.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if kind != "step":  # The program may import a Refloat of its own.
        for name in [name for name in sys.modules if name.partition(".")[0] == "refloat"]:
            del sys.modules[name]
    first, *rest = arguments
    if kind == "kfp":
        with open(path := f"{tempfile.mkdtemp()}/ephemeral_component.py", "wb") as stream:
            stream.write(os.fsencode(first))
        sys.argv[:] = ["-m", "--component_module_path", path, *rest]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(KFP_EXECUTOR)  # type: ignore[attr-defined]
    elif kind == "code":
        sys.argv[:] = ["-c", *rest]
        sys.path.insert(0, "")
        exec(compile(first, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        sys.argv[:], main.__file__ = arguments, os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))

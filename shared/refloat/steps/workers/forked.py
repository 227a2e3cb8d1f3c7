"""Makes a fork server's child look like a Python that has just started, and runs the attempt."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import random
import runpy
import site
import sys
import tempfile
import types
from collections.abc import Iterator
from typing import Any

from refloat.steps.workers import namespaces
from refloat.steps.workers.programs import KFP_EXECUTOR


class Prepared:
    """What the server's imports have done, apart from loading modules."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.is_sound = True
        """If it is false, each child becomes a new Python."""
        self.printed = b""
        self.variables: dict[str, str] = {}
        self.generators: list[Any] = []
        """Those that were seeded at random, and would give each child the same numbers."""


@contextlib.contextmanager
def noting_generators(prepared: Prepared) -> Iterator[None]:
    seed = random.Random.seed

    def noting(generator: Any, a: Any = None, version: int = 2) -> None:
        prepared.generators[:] = [each for each in prepared.generators if each is not generator]
        prepared.generators += [generator] if a is None else []
        seed(generator, a, version)

    random.Random.seed = noting  # type: ignore[method-assign, assignment]
    yield
    random.Random.seed = seed  # type: ignore[method-assign]
    if numpy := sys.modules.get("numpy.random"):
        for each in gc.get_objects():
            if issubclass(type(each), numpy.BitGenerator):
                # The system gives 128 bits, and a person's seed is a small number.
                entropy = getattr(each._seed_seq, "entropy", None)
                prepared.generators += [each] * (isinstance(entropy, int) and entropy > 1 << 64)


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
    if not prepared.is_sound or _hides_a_module(request["roots"]):
        os.execvp(request["argv"][0], request["argv"])
    os.environ.update({**request["variables"], **prepared.variables})
    _reseed(prepared.generators)
    _move(prepared.folder, request["folder"])
    os.write(2, prepared.printed)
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


def _reseed(generators: list[Any]) -> None:
    """The module `random` does this itself for its own generator."""
    for each in generators:
        if isinstance(each, random.Random):
            each.seed()
        else:
            each.state = type(each)().state
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _move(old: str, new: str) -> None:
    """A process's virtual environment and home are in its own folder, as the server's are."""
    sys.path[:] = [each.replace(old, new) for each in sys.path]
    for owner, names in ((sys, "prefix exec_prefix executable"), (site, "USER_BASE USER_SITE")):
        for name in (name for name in names.split() if getattr(owner, name)):
            setattr(owner, name, getattr(owner, name).replace(old, new))
    tempfile.tempdir = None
    importlib.invalidate_caches()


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
        sys.argv = ["-m", "--component_module_path", path, *rest]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(KFP_EXECUTOR)  # type: ignore[attr-defined]
    elif kind == "code":
        sys.argv = ["-c", *rest]
        sys.path.insert(0, "")
        exec(compile(first, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))

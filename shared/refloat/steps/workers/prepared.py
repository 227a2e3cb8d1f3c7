"""Notes what a fork server's imports do besides loading modules, and repeats it in each child."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import random
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from typing import Any

from refloat.steps.workers.programs import OF_ONE_ATTEMPT


class Prepared:
    def __init__(self, folder: str) -> None:
        """`folder` is the server's, and is laid out like that of a process's attempt."""
        self.folder, self.cwd = folder, os.path.join(folder, "while-importing")
        self.obstacle = ""
        """What an import has done, if that means that each child must become a new Python."""
        self.printed = b""
        self.variables: dict[str, str] = {}
        self._generators: list[Any] = []
        """Those that were seeded at random, and would give each child the same numbers."""
        self._is_seeded = False
        """Whether a library has given a seed to the generator of the module `random`."""
        self._made: list[str] = []
        self._paths: list[tuple[dict[str, Any], str]] = []
        """The variables of modules that hold a path in the server's folder."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        seed, mkdir, variable = random.Random.seed, os.mkdir, type(os.environ).__getitem__
        shared: Any = random.seed.__self__  # type: ignore[attr-defined]

        def noting_seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._generators = [each for each in self._generators if each is not generator]
            self._generators += [generator] if a is None else []
            self._is_seeded = a is not None if generator is shared else self._is_seeded
            seed(generator, a, version)

        def noting_variable(variables: Any, name: Any) -> Any:
            if OF_ONE_ATTEMPT.fullmatch(str(name)):
                self.obstacle = f"reads {name}"
            return variable(variables, name)

        def noting_mkdir(path: Any, *arguments: Any, **options: Any) -> None:
            mkdir(path, *arguments, **options)
            self._made.append(os.path.abspath(os.fsdecode(path)))

        with contextlib.ExitStack() as stack:
            for owner, name, replacement in (
                (random.Random, "seed", noting_seed),
                (random, "seed", types.MethodType(noting_seed, shared)),
                (os, "mkdir", noting_mkdir),
                (type(os.environ), "__getitem__", noting_variable),
            ):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
            yield
        self._state = random.getstate()
        self._made = [*filter(os.path.isdir, self._made)]
        # A path that a library keeps elsewhere than in a variable then leads to the attempt too.
        os.chdir(self.folder)
        if any(files for _, _, files in os.walk(self.cwd)):
            self.obstacle = "writes to the working folder"
        shutil.rmtree(self.cwd)
        os.symlink("/proc/self/cwd", self.cwd)
        self._note_numpy()
        for variables in (getattr(each, "__dict__", {}) for each in list(sys.modules.values())):
            for name, value in list(variables.items()):
                is_path = type(value) is str or type(value).__name__ == "PosixPath"
                if is_path and str(value).startswith(self.folder):
                    self._paths.append((variables, name))

    def _note_numpy(self) -> None:
        numpy = sys.modules.get("numpy.random")
        for each in gc.get_objects() if numpy else ():
            if issubclass(type(each), numpy.BitGenerator):  # type: ignore[union-attr]
                # The system gives 128 bits, and a person's seed is a small number.
                entropy = getattr(each._seed_seq, "entropy", None)
                self._generators += [each] * (isinstance(entropy, int) and entropy > 1 << 64)

    def repeat(self, folder: str, cwd: str) -> None:
        """`folder` is the attempt's, and `cwd` where it would have made the imports."""

        def moved(path: Any) -> Any:
            return type(path)(str(path).replace(self.cwd, cwd).replace(self.folder, folder))

        os.environ.update({name: moved(value) for name, value in self.variables.items()})
        sys.path[:] = map(moved, sys.path)
        for variables, name in self._paths:  # Among them are `sys.prefix` and `sys.executable`.
            variables[name] = moved(variables[name])
        for path in self._made:
            os.makedirs(moved(path), exist_ok=True)
        tempfile.tempdir = None
        importlib.invalidate_caches()
        self._reseed()
        os.write(2, self.printed)

    def _reseed(self) -> None:
        if self._is_seeded:  # A fork seeds it at random.
            random.setstate(self._state)
        for each in self._generators:
            if isinstance(each, random.Random):
                each.seed()
            else:
                each.state = type(each)().state
        if (torch := sys.modules.get("torch")) and torch.initial_seed() > 1 << 32:
            torch.default_generator.seed()

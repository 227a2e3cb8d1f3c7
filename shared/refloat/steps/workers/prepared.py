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

from refloat.steps.workers.observing import Observed, Spy, replaced

WHILE_IMPORTING = "while-importing"
"""The server's working folder during its imports."""


class Prepared:
    def __init__(self, folder: str) -> None:
        """`folder` is the server's, and is laid out like that of a process's attempt."""
        self.folder, self.cwd = folder, os.path.join(folder, WHILE_IMPORTING)
        self.obstacle = ""
        """What an import has done, if that means that each child must become a new Python."""
        self.observed = Observed(self.cwd)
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
        seed = random.Random.seed
        shared: Any = random.seed.__self__  # type: ignore[attr-defined]

        def noting_seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._generators = [each for each in self._generators if each is not generator]
            self._generators += [generator] if a is None else []
            self._is_seeded = a is not None if generator is shared else self._is_seeded
            seed(generator, a, version)

        def note_folder(path: Any = ".") -> None:
            if not os.path.exists(path := os.path.abspath(os.fsdecode(path))):
                self._made.append(path)

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(random.Random, "seed", noting_seed))
            stack.enter_context(replaced(random, "seed", types.MethodType(noting_seed, shared)))
            stack.enter_context(replaced(os, "mkdir", Spy(os.mkdir, note_folder)))
            os.mkdir(temporary := os.path.join(self.folder, "temporary"))
            tempfile.tempdir = temporary
            with self.observed.observing():
                yield
        self.obstacle = self.observed.obstacle or self.obstacle
        self._state = random.getstate()
        self._made = [*filter(os.path.isdir, self._made)]
        # A path that a library keeps elsewhere than in a variable then leads to the attempt too.
        os.chdir(self.folder)
        if any(files for _, _, files in os.walk(self.cwd)):
            self.obstacle = "writes to the working folder"
        elif any(files for _, _, files in os.walk(temporary)):
            self.obstacle = "leaves a temporary file"
        elif any(type(each) is tempfile.TemporaryDirectory for each in gc.get_objects()):
            self.obstacle = "keeps a TemporaryDirectory"  # The first child to exit would remove it.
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

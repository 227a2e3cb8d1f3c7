"""Notes what a fork server's imports do besides loading modules, and repeats it in each child."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any


class Prepared:
    def __init__(self, folder: str) -> None:
        """`folder` is the server's, and is laid out like that of a process's attempt."""
        self.folder, self.cwd = folder, os.path.join(folder, "while-importing")
        self.is_sound = True
        """If it is false, each child becomes a new Python."""
        self.printed = b""
        self.variables: dict[str, str] = {}
        self._generators: list[Any] = []
        """Those that were seeded at random, and would give each child the same numbers."""
        self._made: list[str] = []
        self._paths: list[tuple[dict[str, Any], str]] = []
        """The variables of modules that hold a path in the server's folder."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        seed, mkdir = random.Random.seed, os.mkdir

        def noting_seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._generators = [each for each in self._generators if each is not generator]
            self._generators += [generator] if a is None else []
            seed(generator, a, version)

        def noting_mkdir(path: Any, *arguments: Any, **options: Any) -> None:
            mkdir(path, *arguments, **options)
            self._made.append(os.path.abspath(os.fsdecode(path)))

        random.Random.seed, os.mkdir = noting_seed, noting_mkdir  # type: ignore[method-assign, assignment]
        yield
        random.Random.seed, os.mkdir = seed, mkdir  # type: ignore[method-assign]
        self._made = [*filter(os.path.isdir, self._made)]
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
        """The module `random` does this itself for its own generator."""
        for each in self._generators:
            if isinstance(each, random.Random):
                each.seed()
            else:
                each.state = type(each)().state
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()

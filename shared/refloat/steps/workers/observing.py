"""Sees what a fork server's imports look at that may be different for an attempt."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from refloat.steps.workers.programs import OF_ONE_ATTEMPT

_TAKE_A_PATH = [(builtins, "open"), (io, "open")] + [
    (os, name) for name in ("open", "stat", "lstat", "access", "listdir", "scandir")
]


class Spy:
    """Tells `note` of each call. It is no function, so that in a class it becomes no method."""

    def __init__(self, function: Callable[..., Any], note: Callable[..., None]) -> None:
        self._function, self._note = function, note

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._note(*arguments[:1])
        return self._function(*arguments, **options)


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _Arguments(list):  # type: ignore[type-arg]
    """Stands in for `sys.argv`. Many libraries ask for the program's name, which does no harm."""

    was_read = False

    def __getitem__(self, index: Any) -> Any:
        self.was_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Any:
        self.was_read = True
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self.was_read = True
        return super().__contains__(word)


class Observed:
    def __init__(self, cwd: str) -> None:
        self.obstacle = ""
        """What an import has read, if that is different for each attempt."""
        self.arguments = _Arguments(sys.argv)
        """A library may have kept this list, so a child must fill it too."""
        self._cwd = cwd
        self._sought: set[str] = set()
        """The paths that were looked for from the working folder, which was empty."""
        self._loaded: dict[str, int | None] = {}

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        variable = type(os.environ).__getitem__

        def noting_variable(variables: Any, name: Any) -> Any:
            if OF_ONE_ATTEMPT.fullmatch(str(name)):
                self.obstacle = f"reads {name}"
            return variable(variables, name)

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(type(os.environ), "__getitem__", noting_variable))
            stack.enter_context(replaced(sys, "argv", self.arguments))
            for owner, name in _TAKE_A_PATH:
                note = self._note_listing if name.endswith("dir") else self._note_path
                stack.enter_context(replaced(owner, name, Spy(getattr(owner, name), note)))
            yield
        if self.arguments.was_read:
            self.obstacle = "reads the program's arguments"
        for variables in (getattr(each, "__dict__", {}) for each in list(sys.modules.values())):
            if any(type(each) is dict and "REFLOAT_FAILURE" in each for each in variables.values()):
                self.obstacle = "keeps a copy of the variables"
            if "-packages/" in (file := str(variables.get("__file__"))):
                self._loaded[file] = _changed_at(file)

    def would_differ(self, cwd: str) -> bool:
        """Whether the imports would find other files now, in this working folder."""
        return any(os.path.lexists(os.path.join(cwd, each)) for each in self._sought) or any(
            _changed_at(file) != then for file, then in self._loaded.items()
        )

    def _note_path(self, path: Any = None) -> None:
        if (relative := self._relative(path)) and relative.strip("./"):
            self._sought.add(relative)

    def _note_listing(self, path: Any = ".") -> None:
        if relative := self._relative(path):
            self._sought.add(relative)

    def _relative(self, path: Any) -> str:
        """Nothing for a descriptor, or for a path that is the same from any working folder."""
        text = os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""
        is_inside = f"{text}/".startswith(f"{self._cwd}/")
        return os.path.relpath(text, self._cwd) if is_inside else "" if text[:1] == "/" else text


def _changed_at(file: str) -> int | None:
    try:
        return os.stat(file).st_ctime_ns
    except OSError:
        return None

"""Fails a step that looks for a file which its user has, and which it was not given.

Opening such a file would fail by itself. But a step that lists a folder, asks whether a file exists
or falls back on a default would succeed, with another result than on the user's machine.

Libraries look for many files that they do not need. So a look counts only if the user's own code
makes it, with nothing but Python's own modules in between, or if it lists a folder that the step
names. A program that the step starts, and compiled code, are not watched.
"""

from __future__ import annotations

import functools
import json
import os
import sys

from refloat.steps.errors import Fatal, is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDARD = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen", __file__)
_WHY = {
    "unnamed": "no string in its code or its arguments names it",
    "ignored": "it is hidden, or git ignores it",
}


class Guard:
    def __init__(self, codebase: str, roots: list[str], named_folders: list[str] | None) -> None:
        """`named_folders` is None if the step has every file."""
        self._top, self._roots = os.path.join(codebase, ""), roots
        self._real_top = os.path.join(os.path.realpath(codebase), "")
        self._named_folders = named_folders or []
        self._error: Fatal | None = None
        self._stat, self._is_on = os.stat, named_folders is not None
        if self._is_on:
            sys.addaudithook(self._on_event)
            sys.meta_path.append(self)
            # Python has no event for this one. A `partial` stays unbound as a class's attribute.
            os.stat = functools.update_wrapper(functools.partial(self._watched_stat), os.stat)
            for each in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                each.add(os.stat)

    def finish(self) -> None:
        """Stop watching, and raise what the step may have caught."""
        self._is_on = False
        if self._error:
            raise self._error

    def find_spec(self, name: str, *_: object) -> None:
        """Python calls this for a module that it has not found."""
        if self._is_on and _looker()[0]:
            for root in self._roots:
                stem = os.path.join(self._top, root, *name.split("."))
                for path in (f"{stem}.py", f"{stem}/__init__.py"):
                    self._refuse([self._name(path)])

    @functools.cached_property
    def _left_out(self) -> dict[str, str]:
        """The reason for each name. A name that ends with a slash is a folder with all it holds."""
        with open(os.path.join(self._top, "../left-out.json"), encoding="utf-8") as stream:
            return dict(json.load(stream))

    def _watched_stat(self, path: Any, **options: Any) -> os.stat_result:
        try:
            return self._stat(path, **options)
        except FileNotFoundError:
            if self._is_on and options.get("dir_fd") is None:
                self._on_file(path)
            raise

    def _on_event(self, event: str, given: tuple[Any, ...]) -> None:
        if not self._is_on:
            return
        if event == "open" and not given[2] & os.O_CREAT:
            self._on_file(given[0])
        elif event in ("os.listdir", "os.scandir"):
            self._on_listing("." if given[0] is None else given[0], "*", is_pattern=False)
        elif event == "glob.glob/2":
            pattern = (
                os.fsdecode(given[0]) if given[1] else os.fsdecode(given[0]).replace("**", "*")
            )
            self._on_listing(given[2] or ".", pattern, is_pattern=True)
        elif event in ("pathlib.Path.glob", "pathlib.Path.rglob"):
            self._on_listing(
                given[0], "**/" * event.endswith("rglob") + str(given[1]), is_pattern=True
            )

    def _on_file(self, path: Any) -> None:
        if (name := self._name(path)) and "__pycache__" not in name and not self._exists(name):
            is_own, through = _looker()
            if is_own and "makedirs" not in through:
                self._refuse([name, *(name[: n + 1] for n, c in enumerate(name) if c == "/")])

    def _on_listing(self, folder: Any, pattern: str, *, is_pattern: bool) -> None:
        if isinstance(folder, int):
            return
        name = self._name(os.path.join(os.fsdecode(folder), pattern))
        if name is None:
            return
        is_own, through = _looker()
        # A pattern is checked as a whole, and an import looks only for modules.
        if not is_pattern and through & {"glob", "rglob", "importlib", "pkgutil", "rmtree"}:
            return
        parts = name.split("/")
        if is_own or any(name.startswith(f"{each}/") for each in self._named_folders):
            wanted = (n for n in self._left_out if not n.endswith(".py") or pattern.endswith(".py"))
            found = [n for n in wanted if _may_match(n.split("/"), parts)]
            if "**" not in parts:  # A folder that is there is listed, whatever it lacks inside.
                found = [n for n in found if not self._lists(n.split("/"), len(parts))]
            self._refuse(found)

    def _lists(self, parts: list[str], depth: int) -> bool:
        return (
            len(parts) > depth and bool(parts[depth - 1]) and self._exists("/".join(parts[:depth]))
        )

    def _name(self, path: Any) -> str | None:
        """A path relative to the codebase, or None if it is outside."""
        whole = "" if isinstance(path, int) else os.path.abspath(os.fsdecode(path))
        tops = (top for top in (self._top, self._real_top) if whole.startswith(top))
        return next((whole[len(top) :] for top in tops), None)

    def _exists(self, name: str) -> bool:
        return os.access(self._top + name, os.F_OK)

    def _refuse(self, names: list[Any]) -> None:
        for name in names:
            if name in self._left_out and (name.endswith("/") or not self._exists(name)):
                self._error = Fatal(
                    f"the step looks for {name}, which it did not get because "
                    f"{_WHY[self._left_out[name]]}. Pass it as a Path, or list it under `files`. "
                    f"To do without it, list '!{name}' there"
                )
                raise self._error


def _looker() -> tuple[bool, set[str]]:
    """Whether the user's code is looking, and the standard packages and functions that it uses."""
    frame: Any = sys._getframe(1)
    through: set[str] = set()
    while frame:
        file, package = frame.f_code.co_filename, frame.f_globals.get("__name__") or ""
        package = "importlib" if "importlib" in package else package.partition(".")[0]
        # Reading `.env` is all that dotenv is for.
        if (not file.startswith(_STANDARD) or "-packages" in file) and package != "dotenv":
            return is_users(file), through
        through |= {package, frame.f_code.co_name}
        frame = frame.f_back
    return False, through


def _may_match(parts: list[str], pattern: list[str]) -> bool:
    """Whether a pattern finds a path, a folder around it, or something inside it."""
    from fnmatch import fnmatchcase

    if not pattern or not parts[0]:  # An empty part stands for all that a folder holds.
        return True
    if parts[0].startswith(".") and not pattern[0].startswith("."):
        return False
    if pattern[0] == "**":
        return _may_match(parts, pattern[1:]) or (len(parts) > 1 and _may_match(parts[1:], pattern))
    if not fnmatchcase(parts[0], pattern[0]):
        return False
    return len(pattern) == 1 or (len(parts) > 1 and _may_match(parts[1:], pattern[1:]))

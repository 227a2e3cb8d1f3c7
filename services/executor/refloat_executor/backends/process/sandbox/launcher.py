"""Builds the sandbox in which a task written for a container cannot change the user's files.

The task sees the machine's files read-only. It has its own /tmp and /var/tmp, and may create paths
such as /out/x, which really are in the attempt's folder. Refloat's home and store are hidden.

The sandbox guards against accidents. The task still has the user's network and can read the user's
files, so it is no defence against hostile code.
"""

# `os.path.exists` and its like are used because, unlike the methods of Path, they raise no error
# for a name that cannot be looked up.
# ruff: noqa: PTH110, PTH112, PTH113, PTH114

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

from refloat.common import limits
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.process.sandbox.bubblewrap import Bubblewrap
from refloat_executor.backends.process.sandbox.layout import Layout
from refloat_executor.backends.process.sandbox.supervision import ENTRY, PYTHON, Supervision
from refloat_executor.failures import Failed, facts

_TEMPORARY: Final = (Path("/tmp"), Path("/var/tmp"))
_SYSTEM: Final = re.compile(r"/(usr|etc|s?bin|lib(32|64|x32)?|boot|sys|proc|dev|nix|snap)(/.*)?")
"""The machine's system folders, which stand in for the task's image."""
_HIDDEN_IN_HOME: Final = ("store", "secrets", "server", "attempts", "environments", "shared")
"""The folders of Refloat's home that stay hidden even if a task names them."""
_MAX_ENTRIES: Final = 64
"""A folder with more entries stays read-only, unless the task has declared a path in it.

Making a folder writable takes one mount for each of its entries.
"""
_MAX_ENTRIES_IF_DECLARED: Final = 2500
"""The same limit for a declared path. Bubblewrap takes 9,000 arguments, three for each mount."""
_MAX_COPIED_BYTES: Final = 16 * limits.MIB
"""A larger file in /tmp that a command names stays read-only, and is not copied for the task."""
_PATH: Final = re.compile(r"""(?:/[^/\s'"`\\:;,=|&<>(){}\[\]$*?]+)+""")
"""Matches an absolute path in a command, a script or a variable."""


class Sandbox:
    """The sandbox of one process. Its methods do blocking I/O.

    Call `show_named_paths`, then `share` and `reserve` as needed, and start it under `supervision`.
    `name` tells the sandboxes of one attempt apart: its setup's and its task's.
    """

    def __init__(self, bubblewrap: Bubblewrap, attempt: AttemptContext, name: str) -> None:
        self._bubblewrap, self._attempt = bubblewrap, attempt
        self._exit_file = attempt.folder / f"{name}-ending"
        self._layout = layout = Layout(attempt.folder / f"{name}-root")
        self._home = attempt.executor.settings.home
        self._temporary = [folder.resolve() for folder in _TEMPORARY]
        self._needed: set[Path] = set()
        tops = [top for top in Path("/").iterdir() if top.name not in ("proc", "dev")]
        for top in tops:
            layout.show(top)
        for top in tops:
            is_private = top == Path(os.environ.get("HOME", "/root")) or top in self._temporary
            if not (is_private or _SYSTEM.fullmatch(str(top)) or os.path.islink(top)):
                layout.make_writable(top, _MAX_ENTRIES)
        for folder in self._temporary:
            layout.empty(folder)
        for folder in attempt.executor.settings.writable:
            layout.bind(folder, folder, writable=True)
        self._hide_refloat()
        layout.bind(attempt.folder, attempt.folder, writable=True)

    def share(self, source: Path, at: str | None = None, *, writable: bool = True) -> None:
        """Let the task use the machine's `source`, at the same path unless another is given."""
        path = source if at is None else self._resolved(at)
        if at is not None:
            self._make_room(path)
        self._layout.bind(path, source, writable=writable)

    def reserve(self, written: str) -> None:
        """Let the task create a path, whether or not the machine has something there."""
        path = self._resolved(written)
        # The machine's system folders stand in for the image, and a task may name a file of its
        # image as an output. So such a file stays visible.
        is_system_file = _SYSTEM.fullmatch(str(path)) and os.path.lexists(path)
        if not is_system_file and path not in (path.parent, *self._temporary):
            self._make_room(path)

    def show_named_paths(self, needed: Iterable[str], command: Iterable[str]) -> None:
        """Show the paths that these texts name in /tmp, /var/tmp and Refloat's home.

        The task would otherwise find those folders empty. A path in `needed` is only read, while
        one in `command` may be written, so the task gets its own copy if it can. Call this before
        `share` and `reserve`, which override it.
        """
        self._needed = _paths_in([*needed, ENTRY, PYTHON, sys.base_prefix])
        named = _paths_in(command)
        for path in sorted(self._needed | named):
            self._show(path)
        for path in sorted(named):
            self._make_private(path)

    def supervision(self, cwd: Path) -> Supervision:
        command = [*self._bubblewrap.command_for(self._layout.arguments()), "--chdir", str(cwd)]
        return Supervision(self._exit_file, command)

    def host_path_after_exit(self, path: Path | str) -> Path:
        """Like `locate`, but also rewrites the links below `path` to work outside the sandbox.

        That changes the task's files, so the task must have ended.
        """
        found = self.locate(path)
        if found.is_relative_to(self._attempt.folder):
            self._rewrite_links(found, Path(path))
        return found

    def locate(self, path: Path | str) -> Path:
        """The machine's path for what the task sees at `path`, which may be relative to `work`."""
        return self._layout.host_path(self._attempt.folder / "work" / path)

    def _rewrite_links(self, folder: Path, seen_at: Path) -> None:
        """Make the links below `folder` lead to the same files outside the sandbox as in it."""
        pending, visited = [(folder, seen_at)], set()
        while pending:
            folder, seen_at = pending.pop()
            visited.add(folder)
            for link in _links_below(folder):
                seen = seen_at / link.relative_to(folder)
                target = self.locate(seen)
                if Path(os.path.realpath(link)) != target:
                    link.unlink()
                    link.symlink_to(target)
                if target not in visited and target.is_relative_to(self._attempt.folder):
                    pending.append((target, seen))

    def _hide_refloat(self) -> None:
        """Hide Refloat's home, a local store, and the credentials for the bus."""
        executor = self._attempt.executor
        for folder in (self._home, executor.store.local_path("")):
            if folder and self._home not in folder.parents:
                # Create it, since otherwise it could appear unhidden while the task runs.
                folder.mkdir(parents=True, exist_ok=True)
                self._layout.empty(folder)
        for file in (executor.settings.nats_creds, executor.settings.nats_key):
            if file:
                self._layout.bind(file.resolve(), Path(os.devnull), writable=False)

    def _show(self, path: Path) -> None:
        """Show the entry of /tmp, /var/tmp or Refloat's home that contains `path`."""
        store = self._attempt.executor.store.local_path("")
        for each in dict.fromkeys([path, Path(os.path.realpath(path))]):
            for folder in [self._home] if each.is_relative_to(self._home) else self._temporary:
                if each.is_relative_to(folder) and each != folder:
                    name = each.relative_to(folder).parts[0]
                    is_secret = folder == self._home and (
                        name in _HIDDEN_IN_HOME or (store and store.is_relative_to(folder / name))
                    )
                    if not is_secret and self._layout.kind_of(folder) == "own":
                        self._layout.show(folder / name)

    def _make_private(self, path: Path) -> None:
        """Make an existing path in /tmp writable, since a command that names it may write there.

        The task gets a copy, so the machine's file does not change.
        """
        layout = self._layout
        if path.is_relative_to(self._home):
            return
        for folder in (each for each in self._temporary if path.is_relative_to(each)):
            for part in reversed([path, *path.parents][: len(path.parts) - len(folder.parts)]):
                if os.path.islink(part) or layout.kind_of(part) == "writable":
                    return
                if os.path.isdir(part):
                    if layout.kind_of(part) == "read-only" and not layout.make_writable(
                        part, _MAX_ENTRIES
                    ):
                        return
                elif os.path.isfile(part) and part.stat().st_size <= _MAX_COPIED_BYTES:
                    layout.copy(part)

    def _make_room(self, path: Path) -> None:
        """Make the folder of `path` writable, and hide what the machine has at `path`."""
        if not self._layout.make_writable(path.parent, _MAX_ENTRIES_IF_DECLARED):
            message = f"a process cannot have {path}: {path.parent} is too large, or no folder"
            fix = "Choose another path, or use --backend kubernetes."
            raise Failed(facts("prepare", "InvalidSpec", message, fix=fix))
        # A task may declare /work or /tmp, where the user happens to keep the Python that runs the
        # task. What is needed below `path` therefore stays visible.
        kept = [each for each in self._needed if path in each.parents and os.path.exists(each)]
        self._layout.remove(path)
        if kept and os.path.isdir(path):
            self._layout.empty(path)
            for each in kept:
                self._layout.show(Path(*each.parts[: len(path.parts) + 1]))
        self._hide_refloat()

    def _resolved(self, written: str) -> Path:
        """The path with the links in its parent folders resolved, such as /bin to /usr/bin."""
        path = Path("/", os.path.normpath(written).lstrip("/"))
        return self._layout.resolve(path.parent) / path.name


def _links_below(folder: Path) -> list[Path]:
    """Unlike `rglob`, this does not call itself for each level, however deep a task has gone."""
    links, pending = [], [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for each in entries:
                if each.is_symlink():
                    links.append(Path(each.path))
                elif each.is_dir():
                    pending.append(each.path)
    return links


def _paths_in(texts: Iterable[str]) -> set[Path]:
    found = set()
    for text in texts:
        found.update(_PATH.findall(text))
        if text.startswith("/"):  # It may be a path with spaces, or a list of them.
            found.update(part for part in text.split(os.pathsep) if part.startswith("/"))
    return {Path("/", os.path.normpath(path).lstrip("/")) for path in found if len(path) < 4096}

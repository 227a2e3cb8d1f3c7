"""The file system that a sandbox shows, as a list of mounts.

The sandbox's root is a folder in the attempt's folder, and the machine's folders are mounted in it
read-only. To let the task add files to one of them, that folder is replaced by an empty one under
the root, in which each of the machine's entries is mounted read-only.
"""

import os
import shutil
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Final, Literal, TypeAlias

_Kind: TypeAlias = Literal["own", "read-only", "writable"]
"""How a path is mounted.

- own: a folder under the sandbox's root, which the task may write and which goes with the attempt.
- read-only: a path of the machine that the task can only read.
- writable: a path of the machine that the task can change.
"""
_LINKS_FOLLOWED: Final = 40
"""The most links that are followed in one path, as in Linux. It ends a cycle of links."""


class Layout:
    """The mounts of one sandbox. A later call overrides an earlier one for the same path."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._mounts: dict[Path, tuple[_Kind, Path]] = {}
        """For each path that the task sees, how it is mounted, and from where."""
        self.empty(Path("/"))

    def empty(self, path: Path) -> None:
        """Give the task an empty folder in place of the machine's."""
        self._own(path).mkdir(parents=True, exist_ok=True)
        self._mounts[path] = ("own", self._own(path))

    def bind(self, path: Path, source: Path, *, writable: bool) -> None:
        self._mounts[path] = ("writable" if writable else "read-only", source)

    def show(self, path: Path) -> None:
        """Let the task read the machine's `path`, unless something else is there already."""
        if path in self._mounts:
            return
        with suppress(OSError):  # It has just gone, or the user cannot read it either.
            if path.is_symlink():
                self._own(path).symlink_to(path.readlink())
            elif path.exists():
                self.bind(path, path, writable=False)

    def copy(self, path: Path) -> None:
        """Replace a file that `show` mounted by a copy that the task may change."""
        if self._mounts.get(path) == ("read-only", path):
            with suppress(OSError):
                shutil.copy2(path, self._own(path))
                del self._mounts[path]

    def make_writable(self, folder: Path, max_entries: int) -> bool:
        """Let the task add entries to `folder`, which is created if it is missing.

        Each existing entry needs a mount, and each mount takes time. So this returns False if there
        are more than `max_entries`, or if the path is not a folder.
        """
        kind = self.kind_of(folder)
        if kind == "read-only":
            existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
            try:
                entries = list(existing.iterdir())
            except PermissionError:
                entries = []
            except OSError:
                return False
            if len(entries) > max_entries:
                return False
            self.empty(existing)
            for entry in entries:
                self.show(entry)
        if kind != "writable":
            self._own(folder).mkdir(parents=True, exist_ok=True)
        return True

    def remove(self, path: Path) -> None:
        """Hide what the machine has at `path`. This works only if its parent's kind is `own`."""
        if self.kind_of(path.parent) != "own":
            return
        for mount, (kind, _) in list(self._mounts.items()):
            if mount.is_relative_to(path) and kind != "writable":
                del self._mounts[mount]
        if self._own(path).is_dir() and not self._own(path).is_symlink():
            shutil.rmtree(self._own(path))
        self._own(path).unlink(missing_ok=True)

    def kind_of(self, path: Path) -> _Kind:
        return self._mounts[self._mount_of(path)][0]

    def arguments(self) -> list[str]:
        """The mounts as arguments for bubblewrap, with each parent before the mounts inside it."""
        return [
            word
            for path, (kind, source) in sorted(self._mounts.items(), key=lambda each: each[0].parts)
            for word in (
                "--ro-bind-try" if kind == "read-only" else "--bind",
                str(source),
                str(path),
            )
        ]

    def host_path(self, path: Path) -> Path:
        """The machine's path for what the task sees at `path`."""
        return self._source_of(self.resolve(path))

    def resolve(self, path: Path) -> Path:
        """`path` with its links followed as the task would follow them."""
        seen, rest, followed = Path("/"), list(path.parts), 0
        while rest:
            name = rest.pop(0)
            candidate = seen.parent if name == ".." else seen / name
            if followed < _LINKS_FOLLOWED and (target := _target(self._source_of(candidate))):
                rest[:0] = target.parts
                followed += 1
            else:
                seen = candidate
        return seen

    def _source_of(self, path: Path) -> Path:
        mount = self._mount_of(path)
        return self._mounts[mount][1] / path.relative_to(mount)

    def _mount_of(self, path: Path) -> Path:
        return next(each for each in (path, *path.parents) if each in self._mounts)

    def _own(self, path: Path) -> Path:
        """The place of `path` under the sandbox's root."""
        inner = path.relative_to("/")
        # A link under the root may lead to the machine's real files, which must not be changed.
        if any(map(os.path.islink, accumulate([str(self._root), *inner.parts[:-1]], os.path.join))):
            raise PermissionError(f"{path} lies behind a link")
        return self._root / inner


def _target(link: Path) -> Path | None:
    try:
        return link.readlink()
    except OSError:
        return None

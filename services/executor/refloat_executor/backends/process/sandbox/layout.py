"""The file system that a sandbox shows, as a list of mounts.

Its root is a folder of the attempt's own. The machine's folders are mounted in it read-only, and a
folder that the task must write to is rebuilt in the root from the entries that the machine's has.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal, TypeAlias

_Kind: TypeAlias = Literal["own", "read-only", "writable"]
_LINKS_FOLLOWED: Final = 40


class Layout:
    """A later call decides over an earlier one about the same path."""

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
        """Give the task a copy of a file that it sees directly in a folder of its own."""
        if self._mounts.get(path) == ("read-only", path):
            with suppress(OSError):
                shutil.copy2(path, self._own(path))
                del self._mounts[path]

    def make_writable(self, folder: Path, max_entries: int) -> bool:
        """Let the task add entries to `folder`, which is created if it is missing.

        This fails if that would take more than `most` mounts, each of which takes time.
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
        """Take away what the task would see of the machine at `path`, in a folder of its own."""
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
        """The mounts as bubblewrap takes them, each after the one that it lies in."""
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
        """Where the machine has what the task sees at `path`."""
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
        inner = path.relative_to("/")
        # A link in the root leads to the machine's own files, which nothing here may change.
        if os.path.realpath(self._root / inner.parent) != str(self._root.resolve() / inner.parent):
            raise PermissionError(f"{path} lies behind a link")
        return self._root / inner


def _target(link: Path) -> Path | None:
    try:
        return link.readlink()
    except OSError:
        return None

"""Lists the local files and folders that are to become one piece of content. It blocks."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Final, TypeAlias

from refloat.messages import Member
from refloat.problems import Invalid, quote

LINK: Final = ".refloat-link"
"""A file with this ending stands for a symbolic link, and holds its target."""

Tree: TypeAlias = list[tuple[Member, Path]]
"""Entries in the order of their names, each with the real path at which it can be read."""


def list_tree(sources: Mapping[str, Path], within: Path | None = None) -> Tree:
    """Each of `sources` under its name, with all below it. Links are followed.

    Raises Invalid for what cannot be stored, and for a link that leads out of `within`.
    """
    tree = Tree()
    pending = [(name, path.resolve(), frozenset[Path]()) for name, path in sources.items()]
    for name, path, around in pending:
        if within and not path.is_relative_to(within):
            raise Invalid(f"{quote(name)} links out of {within}", "Copy what it points to.")
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise _unstorable(name) from None
        member = Member(name=name, size=None, modified=status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            if path in around:
                raise Invalid(f"{quote(name)} links to a folder around it", "Remove that link.")
            inside = around | {path}
            pending += ((f"{name}/{each.name}", _real(each), inside) for each in path.iterdir())
        elif not stat.S_ISREG(status.st_mode):
            raise _unstorable(name)
        elif name.endswith(LINK) and "/" in name:
            member.name, member.size = name.removesuffix(LINK), 0
            member.link = os.fsdecode(path.read_bytes())
        else:
            member.size, member.executable = status.st_size, bool(status.st_mode & stat.S_IXUSR)
        tree.append((member, path))
    tree.sort(key=lambda entry: entry[0].name)
    names = [member.name for member, _ in tree]
    if len(set(names)) < len(names):
        raise Invalid(f"an entry stands beside its own {LINK} file", "Remove one of the two.")
    return tree


def _real(path: Path) -> Path:
    try:
        return path.resolve(strict=True) if path.is_symlink() else path
    except (OSError, RuntimeError):
        raise _unstorable(path.name) from None


def _unstorable(name: str) -> Invalid:
    fix = "An artifact holds only files and folders, or links to them."
    return Invalid(f"{quote(name)} is a broken link or a special file", fix)

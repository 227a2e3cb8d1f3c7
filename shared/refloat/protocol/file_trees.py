"""Lists the local files and folders that are to become one piece of content. It blocks."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Final, TypeAlias

from refloat.common.problems import Invalid, quote
from refloat.protocol.internal import Member

LINK: Final = ".refloat-link"
"""A file with this ending stands for a symbolic link, and holds its target."""

Tree: TypeAlias = list[tuple[Member, Path]]
"""Entries in the order of their names, each with the real path at which it can be read."""


def list_tree(
    sources: Mapping[str, Path], within: Path | None = None, *, lenient: bool = False
) -> Tree:
    """Each of `sources` under its name, with all below it. Links are followed.

    It raises Invalid for what cannot be stored, and for a link that leads out of `within`. If it is
    `lenient`, it leaves those entries out instead.
    """
    tree = Tree()
    pending = [(name, path, frozenset[Path]()) for name, path in sources.items()]
    for name, given, around in pending:
        try:
            member, path = _entry(name, given, around, within)
            children = list(path.iterdir()) if member.is_folder else []
        except (Invalid, PermissionError):
            if lenient:
                continue
            raise
        tree.append((member, path))
        pending += ((f"{name}/{each.name}", each, around | {path}) for each in children)
    tree.sort(key=lambda entry: entry[0].name)
    names = [member.name for member, _ in tree]
    if len(set(names)) < len(names):
        raise Invalid(f"an entry stands beside its own {LINK} file", "Remove one of the two.")
    return tree


def _entry(
    name: str, path: Path, around: frozenset[Path], within: Path | None
) -> tuple[Member, Path]:
    try:
        # Below the top, each folder on the way is a real one already.
        path = path.resolve(strict=True) if not around or path.is_symlink() else path
        status = path.stat()
    except PermissionError:
        raise
    except (OSError, RuntimeError):
        raise _unstorable(name) from None
    if within and not path.is_relative_to(within):
        raise Invalid(f"{quote(name)} links out of {within}", "Copy what it points to.")
    member = Member(name=name, size=None, modified=status.st_mtime)
    if stat.S_ISDIR(status.st_mode):
        if path in around:
            raise Invalid(f"{quote(name)} links to a folder around it", "Remove that link.")
    elif not stat.S_ISREG(status.st_mode):
        raise _unstorable(name)
    elif name.endswith(LINK) and "/" in name:
        member.name, member.size = name.removesuffix(LINK), 0
        member.link = os.fsdecode(path.read_bytes())
    else:
        member.size, member.executable = status.st_size, bool(status.st_mode & stat.S_IXUSR)
    return member, path


def _unstorable(name: str) -> Invalid:
    fix = "An artifact holds only files and folders, or links to them."
    return Invalid(f"{quote(name)} is a broken link or a special file", fix)

"""Lists the local files and folders that are to be stored as one artifact.

These functions do blocking I/O, so async code calls them in a thread.
"""

import errno
import hashlib
import json
import os
import stat
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Final, TypeAlias

from refloat.common.problems import Invalid, quote
from refloat.protocol.internal import Member

LINK_SUFFIX: Final = ".refloat-link"
"""A file whose name ends in this stands for a symbolic link, and holds the link's target."""
MAX_DEPTH: Final = 256
"""How deeply folders may be nested. Python's own functions for folders fail at about 500."""
_MAX_COPIES: Final = 1000
"""By how many paths links may lead to one folder. A few dozen links can make billions of paths."""

Tree: TypeAlias = list[tuple[Member, Path]]
"""Entries in the order of their names, each with the real path at which it can be read."""


def list_tree(
    sources: Mapping[str, Path], within: Path | None = None, *, lenient: bool = False
) -> Tree:
    """List each of `sources` under its name, with everything below it. Links are followed.

    Raises Invalid for an entry that cannot be stored, and for a link that leads out of `within`.
    With `lenient`, such entries and unreadable ones are left out instead.
    """
    tree = Tree()
    # Each entry carries the real paths of the folders above it, to detect a loop of links.
    pending = [(name, path, frozenset[Path]()) for name, path in sources.items()]
    copies = Counter[Path]()
    for name, given, ancestors in pending:
        try:
            check_depth(name)
            member, path = _entry(name, given, ancestors, within)
            children = list(path.iterdir()) if member.is_folder else []
        except (Invalid, PermissionError):
            if lenient:
                continue
            raise
        if member.is_folder:
            copies[path] += 1
            # Even with `lenient` this ends the listing, since what is left of it would be as vast.
            if copies[path] > _MAX_COPIES:
                message = f"links lead to the folder {quote(name)} by over {_MAX_COPIES:,} paths"
                raise Invalid(message, "Each would be stored as a copy. Remove some of the links.")
        tree.append((member, path))
        pending += ((f"{name}/{each.name}", each, ancestors | {path}) for each in children)
    tree.sort(key=lambda entry: entry[0].name)
    names = [member.name for member, _ in tree]
    if len(set(names)) < len(names):
        raise Invalid(
            f"an entry stands beside its own {LINK_SUFFIX} file", "Remove one of the two."
        )
    return tree


def content_digest(listing: list[Member]) -> str:
    """The name of content. It leaves out times, so the same files always get the same name."""
    entries = [[m.name, m.is_folder, m.executable, m.digest, m.link] for m in listing]
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


def check_depth(name: str) -> None:
    """Raise Invalid if the relative path `name` has too many folders above it."""
    if name.count("/") > MAX_DEPTH:
        message = f"{quote(name)} is more than {MAX_DEPTH} folders deep"
        raise Invalid(message, "Flatten the folders, or pack them into an archive.")


def _entry(
    name: str, path: Path, ancestors: frozenset[Path], within: Path | None
) -> tuple[Member, Path]:
    try:
        # Below the top, the parent is resolved already, so only a link needs resolving.
        path = path.resolve(strict=True) if not ancestors or path.is_symlink() else path
        status = path.stat()
    except PermissionError:
        raise
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
            fix = "Shorten the names, or pack the folder into an archive."
            raise Invalid(f"the path of {quote(name)} is too long", fix) from None
        raise _cannot_store(name) from None
    if within and not path.is_relative_to(within):
        raise Invalid(f"{quote(name)} links out of {within}", "Copy what it points to.")
    member = Member(name=name, size=None, modified=status.st_mtime)
    if stat.S_ISDIR(status.st_mode):
        if path in ancestors:
            raise Invalid(f"{quote(name)} links to a folder around it", "Remove that link.")
    elif not stat.S_ISREG(status.st_mode):
        raise _cannot_store(name)
    elif name.endswith(LINK_SUFFIX) and "/" in name:
        member.name, member.size = name.removesuffix(LINK_SUFFIX), 0
        member.link = os.fsdecode(path.read_bytes())
    else:
        member.size, member.executable = status.st_size, bool(status.st_mode & stat.S_IXUSR)
    return member, path


def _cannot_store(name: str) -> Invalid:
    fix = "An artifact holds only files and folders, or links to them."
    return Invalid(f"{quote(name)} is a broken link or a special file", fix)

"""Finds the files on the user's machine that the patterns under `files` select.

A file that git ignores is left out, because that is where people keep credentials and data. It is
included only if a pattern names it explicitly. Git itself is asked, so its rules apply exactly.
"""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final

from refloat.client.git import run_git
from refloat.common.errors import Refused
from refloat.documents import file_patterns
from refloat.protocol.file_trees import MAX_DEPTH

ALWAYS_IGNORED: Final = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints"}
"""What tools leave in a codebase. These too are included only if a pattern names them."""
_MAX_COPIES: Final = 100
"""By how many paths links may lead to one folder. A few dozen links can make billions of paths."""
_LIST_IGNORED: Final = (
    "ls-files",
    "-z",
    "--others",
    "--ignored",
    "--exclude-standard",
    "--directory",
)


class CodebaseFiles:
    """The files in the folder of one pipeline."""

    def __init__(self, folder: Path, skips: Callable[[Path], bool] = lambda _: False) -> None:
        """`skips` tells the folders that are not to be entered."""
        self._folder, self._skips = folder.resolve(), skips
        self.folders: list[str] = []
        """The folders that were entered."""
        self._ignored: dict[Path, set[Path]] = {}
        self.git_ignored: set[str] = set()
        """The paths that a pattern selected, and that were left out because git ignores them."""

    def select(self, listed: Sequence[str]) -> Iterator[str]:
        """The relative path of each file that the patterns select. Raises Refused."""
        named = file_patterns.literal_paths(listed)
        pending = [("", self._folder, self._ignored_in(self._folder), frozenset[Path](), listed)]
        copies = Counter[Path]()
        # A breadth-first walk. `outer_folders` is for noticing a link that leads back up.
        for prefix, folder, ignored, outer_folders, patterns in pending:
            real = folder.resolve()
            copies[real] += 1
            if real in outer_folders:
                fix = f"Exclude it with '!{prefix[:-1]}'."
                raise Refused("invalid", f"files: {folder} links to a folder around it. {fix}")
            if copies[real] > _MAX_COPIES:
                message = f"files: links lead to {real} by over {_MAX_COPIES} paths"
                raise Refused("invalid", f"{message}. Remove some, or exclude them with '!'.")
            if len(outer_folders) > MAX_DEPTH:
                top = prefix.partition("/")[0]
                message = f"files: {self._folder / top} is more than {MAX_DEPTH} folders deep"
                raise Refused("invalid", f"{message}. Flatten it, or exclude it with '!{top}'.")
            for path in sorted(folder.iterdir()):
                name = f"{prefix}{path.name}"
                is_folder = path.is_dir()
                fits = file_patterns.may_hold_selected if is_folder else file_patterns.is_selected
                if not fits(name, patterns) or (path.name in ALWAYS_IGNORED and name not in named):
                    continue
                if is_folder and self._skips(path):
                    continue
                if path in ignored and name not in named:
                    self.git_ignored.add(name)
                elif is_folder:
                    # Git does not look into a link, an ignored folder or another repository, so it
                    # is asked again from inside.
                    is_opaque_to_git = (
                        path in ignored or path.is_symlink() or (path / ".git").exists()
                    )
                    inner_ignored = self._ignored_in(path) if is_opaque_to_git else ignored
                    # In an ignored folder, only the patterns that name it select anything.
                    inner_patterns = [
                        p
                        for p in patterns
                        if path not in ignored
                        or p[0] == "!"
                        or name in file_patterns.literal_paths([p])
                    ]
                    self.folders.append(name)
                    enclosing = outer_folders | {real}
                    pending.append((f"{name}/", path, inner_ignored, enclosing, inner_patterns))
                elif path.is_file():
                    yield name

    def _ignored_in(self, folder: Path) -> set[Path]:
        if folder not in self._ignored:
            self._ignored[folder] = {folder / name for name in _ignored_by_git(folder)}
        return self._ignored[folder]


def _ignored_by_git(folder: Path) -> list[str]:
    """The files and folders below `folder` that git ignores, as relative paths."""
    outer = [each / ".gitignore" for each in reversed(folder.parents)]
    if shutil.which("git") is None:
        if next(folder.rglob(".gitignore"), None) or any(each.is_file() for each in outer):
            message = "files: git is needed to leave out what .gitignore lists. Install it."
            raise Refused("invalid", message)
        return []
    # The exit code 1 means that the folder is in a repository, and is not ignored there.
    if run_git(folder, "check-ignore", "--quiet", ".").returncode == 1:
        listed = run_git(folder, *_LIST_IGNORED)
    else:
        # The folder is in no repository, or its repository ignores all of it. So git is run on it
        # as a codebase of its own, with an empty repository elsewhere. The .gitignore files of the
        # folders around it still apply, except for rules such as `*` that would ignore everything.
        with tempfile.TemporaryDirectory() as scratch:
            run_git(folder, "init", "--quiet", "--bare", "--template=", scratch)
            lines = (
                line for path in outer if path.is_file() for line in path.read_bytes().splitlines()
            )
            rules = Path(scratch, "rules")
            rules.write_bytes(b"\n".join(line for line in lines if line.strip(b"*/ ")))
            tree = (f"--git-dir={scratch}", "--work-tree=.")
            listed = run_git(folder, *tree, *_LIST_IGNORED, f"--exclude-from={rules}")
    if listed.returncode != 0:
        message = (
            f"files: git cannot tell what it ignores in {folder}: {os.fsdecode(listed.stderr)}"
        )
        raise Refused("invalid", message.strip())
    names = os.fsdecode(listed.stdout).split("\0")
    return [name for name in names if name not in ("", "./")]

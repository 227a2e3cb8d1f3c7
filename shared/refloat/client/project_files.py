"""Finds the files on the client's machine that a list under `files` selects.

What git ignores stays behind unless a pattern names it itself, because that is where people keep
credentials and data.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from refloat.common.errors import Refused
from refloat.documents import file_patterns

_LITTER: Final = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints"}
_LIST_IGNORED: Final = (
    "ls-files",
    "-z",
    "--others",
    "--ignored",
    "--exclude-standard",
    "--directory",
)


class ProjectFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._ignored: dict[Path, set[Path]] = {}
        self.left_behind: set[str] = set()
        """What a pattern selected, and git ignores."""

    def select(self, listed: Sequence[str]) -> Iterator[str]:
        named = file_patterns.named(listed)
        pending = [("", self._folder, self._ignored_in(self._folder), frozenset[Path](), listed)]
        for below, folder, ignored, around, patterns in pending:
            if folder.resolve() in around:
                message = (
                    f"files: {folder} links to a folder around it. Exclude it with '!{below[:-1]}'."
                )
                raise Refused("invalid", message)
            for path in sorted(folder.iterdir()):
                name, is_folder = f"{below}{path.name}", path.is_dir()
                wanted = file_patterns.may_hold_selected if is_folder else file_patterns.is_selected
                if not wanted(name, patterns) or (path.name in _LITTER and name not in named):
                    continue
                if path in ignored and name not in named:
                    self.left_behind.add(name)
                elif is_folder:
                    # Git does not look into a link, an ignored folder or another repository.
                    is_unseen = path in ignored or path.is_symlink() or (path / ".git").exists()
                    inside = self._ignored_in(path) if is_unseen else ignored
                    # In an ignored folder, only the patterns that name it select anything.
                    own = [
                        p
                        for p in patterns
                        if path not in ignored or p[0] == "!" or name in file_patterns.named([p])
                    ]
                    pending.append((f"{name}/", path, inside, around | {folder.resolve()}, own))
                elif path.is_file():
                    yield name

    def _ignored_in(self, folder: Path) -> set[Path]:
        if folder not in self._ignored:
            self._ignored[folder] = {folder / name for name in _ask_git(folder)}
        return self._ignored[folder]


def _ask_git(folder: Path) -> list[str]:
    outer = [each / ".gitignore" for each in reversed(folder.parents)]
    if shutil.which("git") is None:
        if next(folder.rglob(".gitignore"), None) or any(each.is_file() for each in outer):
            message = "files: git is needed to leave out what .gitignore lists. Install it."
            raise Refused("invalid", message)
        return []
    if _git(folder, "check-ignore", "--quiet", ".").returncode == 1:
        listed = _git(folder, *_LIST_IGNORED)
    else:
        # The folder is in no repository, or is ignored as a whole. Git then judges it as a project
        # of its own, by its .gitignore files and by those rules around it that single out files.
        with tempfile.TemporaryDirectory() as scratch:
            _git(folder, "init", "--quiet", "--bare", "--template=", scratch)
            lines = (
                line for path in outer if path.is_file() for line in path.read_bytes().splitlines()
            )
            rules = Path(scratch, "rules")
            rules.write_bytes(b"\n".join(line for line in lines if line.strip(b"*/ ")))
            tree = (f"--git-dir={scratch}", "--work-tree=.")
            listed = _git(folder, *tree, *_LIST_IGNORED, f"--exclude-from={rules}")
    if listed.returncode != 0:
        message = (
            f"files: git cannot tell what it ignores in {folder}: {os.fsdecode(listed.stderr)}"
        )
        raise Refused("invalid", message.strip())
    names = os.fsdecode(listed.stdout).split("\0")
    return [name for name in names if name not in ("", "./")]


def _git(folder: Path, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
    # In a git hook, these variables would point at the hook's repository.
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    return subprocess.run(
        ["git", *arguments], cwd=folder, env=env, capture_output=True, check=False
    )

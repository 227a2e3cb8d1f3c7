"""Asks git about the user's folder."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from refloat.protocol.events import Git


def run_git(folder: Path, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
    # In a git hook, these variables would point at the hook's repository.
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    return subprocess.run(
        ["git", *arguments], cwd=folder, env=env, capture_output=True, check=False
    )


def state_of(folder: Path, file: Path | None) -> Git | None:
    """None if `folder` is in no repository that has a commit. `file` is the pipeline's."""
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    with suppress(OSError):
        # Without the first option, it could take a lock for which the user's own git then fails.
        options = "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal"
        text = run_git(folder, "--no-optional-locks", "status", *options).stdout
        if commit := re.search(rb"(?m)^# branch.oid ([0-9a-f]+)$", text):
            is_clean = all(line.startswith(b"#") for line in text.splitlines())
            # The status says nothing of an ignored file, which is in no commit either.
            if is_clean and file:
                is_clean = run_git(folder, "check-ignore", "-q", str(file)).returncode == 1
            return Git(commit=commit[1].decode(), clean=is_clean)
    return None

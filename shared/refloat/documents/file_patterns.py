"""What a list under `files` selects. The client and the compiler both go by this.

A pattern is a path or a glob, and selects a folder with all that is in it. One that begins with `!`
takes away what earlier ones selected; without a slash it applies at any depth.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath


def is_selected(name: str, patterns: Sequence[str]) -> bool:
    """The last pattern that matches decides."""
    last = next((each for each in reversed(patterns) if matches(name, each)), "!")
    return not last.startswith("!")


def matches(name: str, pattern: str) -> bool:
    return _match(name.split("/"), _steps(pattern), if_short=False)


def may_hold_selected(folder: str, patterns: Sequence[str]) -> bool:
    for pattern in reversed(patterns):
        if pattern.startswith("!"):
            if matches(folder, pattern):
                return False
        elif _match(folder.split("/"), _steps(pattern), if_short=True):
            return True
    return False


def named(patterns: Iterable[str]) -> set[str]:
    """The paths that the patterns spell out, with the folders on the way to them."""
    lists = (_steps(each) for each in patterns if not each.startswith("!"))
    return {"/".join(steps[:end]) for steps in lists for end in range(1, len(steps) + 1)}


def _steps(pattern: str) -> tuple[str, ...]:
    path = pattern.removeprefix("!")
    is_anywhere = pattern.startswith("!") and "/" not in path.rstrip("/")
    steps = ("**",) * is_anywhere + PurePosixPath(path).parts
    return tuple(
        step for n, step in enumerate(steps) if step != "**" or steps[n + 1 : n + 2] != ("**",)
    )


def _match(parts: Sequence[str], steps: Sequence[str], *, if_short: bool) -> bool:
    """`if_short` is the answer when the name ends before the pattern does."""
    reached = {0}
    for part in parts:
        reached |= {n + 1 for n in reached if n < len(steps) and steps[n] == "**"}
        if len(steps) in reached:
            return True
        fitting = (n for n in reached if steps[n] == part or fnmatchcase(part, steps[n]))
        reached = {n if steps[n] == "**" else n + 1 for n in fitting}
    return len(steps) in reached or (if_short and bool(reached))

"""Decides which files the patterns under a pipeline's `files` select.

The client uses this to choose the files to upload, and the compiler to choose those of each task,
so the two always agree.

A pattern is a path or a glob. If it matches a folder, it selects all that is in the folder. A
pattern that begins with `!` excludes what earlier patterns selected. Such a pattern applies at any
depth, unless it has a slash before its end.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath


def is_selected(name: str, patterns: Sequence[str]) -> bool:
    """Whether the patterns select the file `name`. The last pattern that matches it decides."""
    for pattern in reversed(patterns):
        if matches(name, pattern):
            return not pattern.startswith("!")
    return False


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern`, without its `!`, matches the path `name` or a folder above it."""
    return _match(name.split("/"), _segments(pattern), prefix_matches=False)


def may_hold_selected(folder: str, patterns: Sequence[str]) -> bool:
    """Whether a selected file could be inside `folder`. If not, a search can skip the folder."""
    for pattern in reversed(patterns):
        if pattern.startswith("!"):
            if matches(folder, pattern):
                return False
        elif _match(folder.split("/"), _segments(pattern), prefix_matches=True):
            return True
    return False


def literal_paths(patterns: Iterable[str]) -> set[str]:
    """Return the paths that the including patterns spell out, and the folders above them."""
    lists = (_segments(each) for each in patterns if not each.startswith("!"))
    return {"/".join(segments[:end]) for segments in lists for end in range(1, len(segments) + 1)}


def _segments(pattern: str) -> tuple[str, ...]:
    path = pattern.removeprefix("!")
    at_any_depth = pattern.startswith("!") and "/" not in path.rstrip("/")
    segments = PurePosixPath(path).parts
    if at_any_depth:
        segments = ("**", *segments)
    # Several `**` in a row mean the same as one.
    return tuple(
        segment
        for n, segment in enumerate(segments)
        if segment != "**" or segments[n + 1 : n + 2] != ("**",)
    )


def _match(parts: Sequence[str], segments: Sequence[str], *, prefix_matches: bool) -> bool:
    """Whether the `segments` of a pattern match the `parts` of a path, or a folder above it.

    `prefix_matches` is the answer if the path matches so far, but ends before the pattern does.
    """
    reached = {0}  # Each position in the pattern to which the parts so far can lead.
    for part in parts:
        # `**` may match no part at all.
        reached |= {n + 1 for n in reached if n < len(segments) and segments[n] == "**"}
        if len(segments) in reached:
            return True  # The pattern matches a folder that contains the path.
        fitting = (n for n in reached if segments[n] == part or fnmatchcase(part, segments[n]))
        reached = {n if segments[n] == "**" else n + 1 for n in fitting}
    return len(segments) in reached or (prefix_matches and bool(reached))

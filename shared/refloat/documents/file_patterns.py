"""What a list under `files` selects. The client and the compiler both go by this.

A pattern is a path or a glob, and selects a folder with all that is in it. One that begins with `!`
takes away what earlier ones selected; without a slash it applies at any depth.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath


def is_selected(name: str, patterns: Sequence[str]) -> bool:
    """The last pattern that matches decides."""
    for pattern in reversed(patterns):
        if matches(name, pattern):
            return not pattern.startswith("!")
    return False


def matches(name: str, pattern: str) -> bool:
    return _match(name.split("/"), _segments(pattern), prefix_matches=False)


def may_hold_selected(folder: str, patterns: Sequence[str]) -> bool:
    for pattern in reversed(patterns):
        if pattern.startswith("!"):
            if matches(folder, pattern):
                return False
        elif _match(folder.split("/"), _segments(pattern), prefix_matches=True):
            return True
    return False


def named(patterns: Iterable[str]) -> set[str]:
    """The paths that the patterns spell out, with the folders on the way to them."""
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
    """`if_short` is the answer when the name ends before the pattern does."""
    reached = {0}  # Each position in the pattern to which the parts so far can lead.
    for part in parts:
        # `**` may match no part at all.
        reached |= {n + 1 for n in reached if n < len(segments) and segments[n] == "**"}
        if len(segments) in reached:
            return True  # The pattern matches a folder that contains the path.
        fitting = (n for n in reached if segments[n] == part or fnmatchcase(part, segments[n]))
        reached = {n if segments[n] == "**" else n + 1 for n in fitting}
    return len(segments) in reached or (prefix_matches and bool(reached))

"""Parses a user's Python in a process that has other threads."""

import ast
import warnings


def parse_python(source: str | bytes) -> ast.Module:
    """Raises what `ast.parse` does for bad code.

    Python 3.11 counts the depth of a tree in one variable for all threads. A parse fails with a
    SystemError if a garbage collection lets another one begin meanwhile, so it is tried again.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source)
        except SystemError:
            return ast.parse(source)

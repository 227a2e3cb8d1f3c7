"""Compiles the regular expressions that users write.

They run on RE2 and not on Python's `re`. RE2 matches in linear time, so no pattern can stall a
service by backtracking.
"""

from functools import lru_cache
from typing import Any

from refloat.common.problems import Invalid, quote


@lru_cache(maxsize=512)
def compile_pattern(pattern: str) -> Any:
    """Compile a pattern in which `^` and `$` match at each line, or raise Invalid."""
    import re2  # Imported on first use, to keep the command's start fast.

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(f"(?m){pattern}", options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").replace("(?m)", "")
        fix = "The syntax is RE2's. Put \\ before a bracket that stands for itself."
        raise Invalid(f"{quote(pattern)} is not a regular expression: {reason}", fix) from None


def check_pattern(pattern: str) -> str:
    """Return `pattern` if it compiles, and raise Invalid otherwise."""
    compile_pattern(pattern)
    return pattern


def occurs(pattern: str, text: str) -> bool:
    """Whether `pattern` matches anywhere in `text`."""
    return compile_pattern(pattern).search(text) is not None

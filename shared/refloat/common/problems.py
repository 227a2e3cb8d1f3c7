"""Describes a mistake in a user's input: what is wrong, where, and how to fix it.

Code that checks a single value raises `Invalid`. A caller that knows where the value was written
catches it and turns it into a `Problem`. The functions here help to word both.
"""

from collections.abc import Collection
from difflib import get_close_matches

from pydantic import ValidationError

from refloat.common.model import Model

_MAX_NAMES_LISTED = 12
_MAX_ERRORS = 20
_MAX_NAMES_COMPARED = 2_000


class Problem(Model):
    """One mistake in an input, with its place and its fix.

    `file` is set only if the mistake is in another pipeline's file, which a task refers to.
    """

    path: str
    """The field, such as `tasks.train.image`. It is empty for the document as a whole."""
    line: int | None = None
    file: str | None = None
    message: str
    fix: str = ""


class Invalid(ValueError):
    """A bad value, raised by code that does not know where the value was written."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix


def quote(value: object, limit: int = 60) -> str:
    """Format a user's value for a message: in quotes, on one line, and cut at `limit`."""
    text = value if isinstance(value, str) else repr(value)
    return repr(text if len(text) <= limit else text[:limit] + "…")


def suggest(word: str, known: Collection[str], what: str) -> str:
    """Return the fix for an unknown name: the most similar known name, or else the choices.

    `what` is the plural noun for the known names, such as "fields".
    """
    if not known:
        return f"There are no {what}."
    # A large file full of mistakes would compare each wrong name with each known one, which is
    # quadratic. So among very many names, only those with the same last two letters are compared.
    candidates = (
        known if len(known) <= _MAX_NAMES_COMPARED else [k for k in known if k[-2:] == word[-2:]]
    )
    by_lowercase = {name.lower(): name for name in candidates}
    if close := get_close_matches(word[:100].lower(), by_lowercase, n=1, cutoff=0.65):
        return f"Did you mean {by_lowercase[close[0]]!r}?"
    names = sorted(known)
    more = ", …" if len(names) > _MAX_NAMES_LISTED else ""
    return f"The {what} are: {', '.join(names[:_MAX_NAMES_LISTED])}{more}."


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 task" or "2 tasks"."""
    return f"{number} {noun}" + ("" if number == 1 else "s")


def describe_errors(error: ValidationError) -> str:
    """Name the first fields of a message that are wrong, each with what is wrong with it."""
    found = error.errors()[:_MAX_ERRORS]
    return " ".join(
        f"{'.'.join(map(str, each['loc']))}: {each['msg'].removeprefix('Value error, ')}."
        for each in found
    )

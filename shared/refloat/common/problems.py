"""What is wrong with an input, where, and what to do about it."""

from collections.abc import Collection
from difflib import get_close_matches

from refloat.common.model import Model

_MAX_NAMES_LISTED = 12
_MAX_NAMES_COMPARED = 2_000


class Problem(Model):
    """One fault in a submission. It has a `file` if it is in a pipeline that a task names."""

    path: str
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
    """Show a user's value inside a message, on one line and at a readable length."""
    text = value if isinstance(value, str) else repr(value)
    return repr(text if len(text) <= limit else text[:limit] + "…")


def suggest(word: str, known: Collection[str], what: str) -> str:
    """The fix for an unknown name: the nearest known one, or else the choices."""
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
    return f"{number} {noun}" + ("" if number == 1 else "s")

"""The exceptions of Python steps, and how any exception is described to the user."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from traceback import FrameSummary

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))


class Fatal(Exception):
    """Raise this in a step to say that another attempt would fail in the same way."""


class Mistake(TypeError):
    """A pipeline's function cannot be turned into a graph.

    Without a `place`, which is a file and a line, it is the user's innermost frame that is wrong.
    """

    def __init__(self, message: str, fix: str = "", place: tuple[str, int] | None = None) -> None:
        super().__init__(f"{message}. {fix}" if fix else message)
        self.message, self.fix, self.place = message, fix, place


def is_users(file: str) -> bool:
    """Whether a file of code is neither Python's, nor Refloat's, nor an installed package's."""
    standard = os.path.dirname(os.__file__)
    is_library = "-packages" + os.sep in file or file.startswith(
        ("<frozen", standard + os.sep, _OWN_FOLDER + os.sep)
    )
    return not is_library and "importlib._bootstrap" not in file


def users_frames(error: BaseException) -> list[FrameSummary]:
    import traceback

    return [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]


def calling_place() -> tuple[str, int]:
    """The file and the line from which Refloat was called."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FOLDER + os.sep):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def type_name(value: object) -> str:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    is_plain = package in ("builtins", "__main__", "__notebook__")
    return kind.__name__ if is_plain else f"{package}.{kind.__name__}"


def summary(error: BaseException) -> str:
    """An exception's type and message, as the last line of a traceback has them."""
    try:
        text = str(error)
    except Exception:
        text = "<its message cannot be shown>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(word: str, known: Iterable[str], what: str) -> str:
    from difflib import get_close_matches

    names = sorted(known)
    if close := get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The {what} are: {', '.join(names)}." if names else f"There are no {what}."

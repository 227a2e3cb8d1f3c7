"""Where output goes, and how users' text is kept from acting on the terminal."""

import re
import sys
from datetime import datetime
from typing import Final

from pydantic_core import to_json
from rich.console import Console
from rich.text import Text

from refloat.common.durations import format_duration
from refloat.common.model import Json, utc_now

STYLES: Final = {
    "succeeded": "green",
    "failed": "red",
    "rejected": "red",
    "cancelled": "yellow",
    "waiting": "yellow",
    "running": "cyan",
    "pending": "dim",
    "skipped": "dim",
    "stopped": "yellow",
}
_ESCAPES: Final = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CONTROLS: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit from inside whichever task is printing, and nothing would be unwound.
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    made = _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 10_000  # A pipe has no edge to fit a table to.
    return made


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROLS.sub("\ufffd", _ESCAPES.sub("", text)), style=style)


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def state(name: str) -> Text:
    return Text(name, style=STYLES[name])


def between(start: datetime | None, end: datetime | None) -> str:
    """How long something took, or has taken so far."""
    return format_duration(((end or utc_now()) - start).total_seconds()) if start else ""


def print_json(document: Json) -> None:
    sys.stdout.buffer.write(to_json(document, indent=2) + b"\n")
    sys.stdout.flush()

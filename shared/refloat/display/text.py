"""The console that commands print to, and helpers that make text safe to print.

Logs and names come from users' tasks, and could hold escape sequences that control the terminal.
`plain` removes them.
"""

import re
import sys
from datetime import datetime
from typing import Final

from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from rich.text import Text

from refloat.common.durations import format_duration
from refloat.common.model import Json, utc_now

_STYLES: Final = {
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
        # Rich would exit from inside whichever task is printing, and no service would be stopped.
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    made = _Console(
        stderr=stderr,
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
    )
    if not made.is_terminal:
        made.width = 10_000  # Output to a pipe or a file must not be wrapped.
    return made


def plain(text: str, style: str = "") -> Text:
    """Text without ANSI escape sequences, and with U+FFFD for other control characters."""
    return Text(_CONTROLS.sub("\ufffd", _ESCAPES.sub("", text)), style=style)


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def state(name: str) -> Text:
    """The name of a state, in its colour."""
    return Text(name, style=_STYLES[name])


def elapsed(start: datetime | None, end: datetime | None) -> str:
    """How long something took, or has taken so far."""
    return format_duration(((end or utc_now()) - start).total_seconds()) if start else ""


def new_table(*headers: str) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for header in headers:
        table.add_column(header, no_wrap=bool(header), overflow="fold")
    return table


def print_json(document: Json) -> None:
    sys.stdout.buffer.write(to_json(document, indent=2) + b"\n")
    sys.stdout.flush()

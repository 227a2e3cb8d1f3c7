"""Turns the macros that KFP fills in a submitted text, such as `[[ScheduledTime]]`, into terms.

A macro's time is in UTC, and is written in Go's layout or in that of strftime.
"""

import re
from collections.abc import Callable
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat.plan.terms import Join, Read, Term, apply

MACRO: Final = re.compile(
    r"\[\[(?P<name>RunUUID|Index)\]\]"
    r"|\[\[(?P<time>Scheduled|Current)Time(?:\.(?P<layout>[^\n]{0,200}?))?\]\]"
    r"|\{\{\$\.(?P<clock>scheduled|current)Time\.strftime\('(?P<format>[^\n]{0,200}?)'\)\}\}"
)
_DEFAULT_LAYOUT: Final = "20060102150405"
_FROM_GO: Final = {
    "January": "%B", "Jan": "%b", "Monday": "%A", "Mon": "%a", "MST": "UTC", "PM": "%p",
    "_2006": "_%Y", "2006": "%Y", "002": "%j", "01": "%m", "02": "%d", "03": "%I", "04": "%M",
    "05": "%S", "06": "%y", "15": "%H", "_2": "%e", "1": "%-m", "2": "%-d", "3": "%-I", "4": "%-M",
    "5": "%-S", "%": "%%",
}  # fmt: skip
"""The parts of Go's reference time. Of two that begin alike, the longer comes first."""
_GO_PART: Final = re.compile(
    r"(?P<zone>[-Z]07(?::00:00|0000|:00|00)?)|(?P<fraction>[.,](?:0+|9+)(?!\d))"
    r"|(?P<refused>pm|__2)|"
    + "|".join(f"{each}(?![a-z])" if each in ("Jan", "Mon") else each for each in _FROM_GO)
)
_DIRECTIVES: Final = "AaBbCDdeFHIjMmnpRSsTtUuVWwYyZz%"
"""Those that mean the same to KFP and to Python."""


def fill(text: str, between: Callable[[str], Term]) -> Term:
    """The term for a text with macros. `between` gives the terms for the rest of it."""
    parts: list[Term] = []
    position = 0
    for found in MACRO.finditer(text):
        parts += [between(text[position : found.start()]), _term(found)]
        position = found.end()
    return Join(parts=[*parts, between(text[position:])])


def _term(macro: re.Match[str]) -> Term:
    if macro["name"] == "Index":
        fix = "Tell the runs apart by [[ScheduledTime]] or [[RunUUID]]."
        raise Invalid("the macro [[Index]] has no value, because runs are not numbered", fix)
    if macro["name"]:
        return apply("uuid", Read(address=("run", "uid")))
    if macro["time"]:
        layout = _DEFAULT_LAYOUT if macro["layout"] is None else macro["layout"]
        written = _GO_PART.sub(_as_directive, layout)
    else:
        written = macro["format"]
        for directive in re.findall(r"%.?", written):
            if len(directive) < 2 or directive[1] not in _DIRECTIVES:
                fix = f"Use one of %{' %'.join(_DIRECTIVES)}."
                raise Invalid(f"a macro cannot write a time with {quote(directive)}", fix)
    is_scheduled = (macro["time"] or macro["clock"]).lower() == "scheduled"
    time = Read(address=("run", "scheduled_at" if is_scheduled else "started_at"))
    return apply("format_time", time, written)


def _as_directive(part: re.Match[str]) -> str:
    if part["refused"]:
        raise Invalid(f"a macro cannot write a time with {quote(part[0])}", "Use PM or 002.")
    if zone := part["zone"]:
        return "Z" if zone[0] == "Z" else f"+00{zone[3:]}"
    if fraction := part["fraction"]:  # The time is in whole seconds, and nines leave out zeros.
        return fraction if "0" in fraction else ""
    return _FROM_GO[part[0]]

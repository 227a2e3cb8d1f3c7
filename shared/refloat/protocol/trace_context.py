"""Reads and writes W3C's `traceparent`, which says in which span of a trace some work happens."""

import os
import re
import sys
from typing import Final

HEADER: Final = "traceparent"
VARIABLE: Final = "TRACEPARENT"
_FORM: Final = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def valid(text: str | None) -> str | None:
    """The standard has a receiver ignore a malformed value, and go on with the request."""
    return text.strip() if text and _FORM.fullmatch(text.strip()) else None


def written(trace_id: int, span_id: int, flags: int) -> str:
    return f"00-{trace_id:032x}-{span_id:016x}-{flags:02x}"


def current() -> str | None:
    """This program's present span if it uses OpenTelemetry, or else that of whoever started it."""
    if trace := sys.modules.get("opentelemetry.trace"):
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            return written(span.trace_id, span.span_id, span.trace_flags)
    return valid(os.environ.get(VARIABLE))

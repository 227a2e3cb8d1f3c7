"""How a back end says that an attempt did not work."""

import json
import re
from typing import Any

from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid
from refloat.common.values import valid_unicode
from refloat.protocol.events import Facts, Stage

_MESSAGE_CHARS = 4_000


def facts(stage: Stage, reason: str, message: str = "", **more: Any) -> Facts:
    return Facts(stage=stage, reason=reason, message=_readable(message), **more)


def with_declaration(found: Facts, text: str) -> Facts:
    """Add what the task wrote to $REFLOAT_FAILURE: a message, or a JSON object."""
    try:
        declared = json.loads(text)
    except (ValueError, RecursionError):
        # Kubernetes keeps only 4 KiB of it, so what it says may have lost one of its ends.
        declared = {"fatal": True, "message": text} if re.search(r'"fatal": *true', text) else None
    if not isinstance(declared, dict) or not declared.keys() <= {"message", "fatal", "retry_after"}:
        declared = {"message": text.strip()}
    found = found.model_copy(
        update={"declared": "fatal" if declared.get("fatal") is True else None}
    )
    message = str(declared.get("message") or "")
    if "retry_after" in declared:
        try:
            found.retry_after = parse_duration(str(declared["retry_after"]))
        except Invalid as error:
            message += f" (retry_after: {error.message})"
    found.message = _readable(f"{found.message}: {message}") if message else found.message
    return found


def _readable(message: str) -> str:
    # A file name may hold bytes that are not text, and JSON cannot.
    return valid_unicode(message)[:_MESSAGE_CHARS]


class Failed(Exception):
    """The attempt is over."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts.message)
        self.facts = facts


class Blocked(Exception):
    """The attempt could not be launched. It may be tried again as the same attempt."""

    def __init__(self, facts: Facts, retry_after: float = 0) -> None:
        super().__init__(facts.message)
        self.facts = facts
        self.retry_after = retry_after

"""The exceptions with which a back end says that an attempt did not work.

Each carries `Facts`: what was seen, with no judgement. The retry service makes the verdict.
"""

import json
import re
from typing import Any

from refloat.common.durations import parse_duration
from refloat.common.problems import Invalid
from refloat.common.values import valid_unicode
from refloat.protocol.events import Facts, Stage
from refloat.steps.packages import INSTALL_FAILED

_MESSAGE_CHARS = 4_000
_DECLARED = {"message", "fatal", "retry_after", "traceback"}


def facts(stage: Stage, reason: str, message: str = "", **more: Any) -> Facts:
    """Build `Facts` with a message that is valid Unicode and of bounded length."""
    return Facts(stage=stage, reason=reason, message=_readable(message), **more)


def is_lasting(error: Exception, message: str) -> bool:
    """Whether a transfer from or to a place outside the store would fail in this way again."""
    kinds = (FileNotFoundError, PermissionError, ImportError, Invalid)
    return isinstance(error, kinds) or "credentials" in message.lower()


def with_declared_failure(found: Facts, text: str) -> Facts:
    """Add what the task wrote to $REFLOAT_FAILURE to the facts of its failure.

    `text` is a JSON object with any of `message`, `fatal`, `retry_after` and `traceback`. Anything
    else is taken as a plain message.
    """
    try:
        declared = json.loads(text)
    except (ValueError, RecursionError):
        # Kubernetes keeps only 4 KiB of a termination message, so this may be truncated JSON that
        # still says `fatal`.
        declared = {"fatal": True, "message": text} if re.search(r'"fatal": *true', text) else None
    if not isinstance(declared, dict) or not declared.keys() <= _DECLARED:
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
    if "traceback" in declared:  # An exception says all, and the exit code nothing.
        found.message, found.traceback = _readable(message), _readable(str(declared["traceback"]))
        if message.startswith(f"Fatal: {INSTALL_FAILED}"):
            found.stage, found.reason, found.declared = "prepare", "SetupFailed", None
            found.message = found.message.removeprefix("Fatal: ")
    elif message:
        found.message = _readable(f"{found.message}: {message}")
    return found


def _readable(message: str) -> str:
    # A message may quote a file name that is not UTF-8, which JSON cannot hold.
    return valid_unicode(message)[:_MESSAGE_CHARS]


class Failed(Exception):
    """The attempt is over and has failed. Another try needs a new attempt."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts.message)
        self.facts = facts


class ClaimLost(Exception):
    """Another executor has taken the attempt, so this one must report nothing of it."""


class Blocked(Exception):
    """The attempt cannot be launched at present, for example because a quota is used up.

    The runner parks it, and the same attempt is delivered again, no sooner than `retry_after`
    seconds from now.
    """

    def __init__(self, facts: Facts, retry_after: float = 0) -> None:
        super().__init__(facts.message)
        self.facts = facts
        self.retry_after = retry_after

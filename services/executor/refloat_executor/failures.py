"""The two ways in which a back end says that an attempt did not work."""

from typing import Any

from refloat.events import Facts, Stage

_MESSAGE_CHARS = 4_000


def facts(stage: Stage, reason: str, message: str = "", **more: Any) -> Facts:
    # A file name may hold bytes that are not text, and JSON cannot.
    message = message.encode(errors="replace").decode()[:_MESSAGE_CHARS]
    return Facts(stage=stage, reason=reason, message=message, **more)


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

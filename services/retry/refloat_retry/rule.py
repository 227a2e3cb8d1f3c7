"""What a rule is, and when it matches."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Final, Literal

from refloat.common.regex import occurs
from refloat.plan.model import CustomRule
from refloat.protocol.events import Facts, Stage, StopCause

_OWN_FAILURES: Final = ("Error", "OOMKilled", "ResourceFailed")


@dataclass(frozen=True)
class Rule:
    """It matches when every condition that it sets holds."""

    name: str
    verdict: Literal["fatal", "system", "user"]
    situation: str
    advice: str
    grace: float = 0
    """How long an attempt may wait before the verdict falls."""
    free: bool = False
    """The retry spends no budget and is due at once."""
    moves: bool = False
    """The next attempt prefers another host, as after any `system` verdict."""
    grows: str | None = None
    """The resource that ran out."""
    at_submission: Literal["certain", "missing"] | None = None
    """Whether a dry run that meets it rejects the run, although it has a grace period: always, or
    if no other step could create what is missing."""

    stage: Stage | None = None
    stopped: StopCause | None = None
    reasons: str = ""
    """Separated by spaces. A disruption's reason counts too."""
    http: Container[int | None] | None = None
    exit_codes: Container[int | None] | None = None
    text: str = ""
    """A pattern to find in the message, whatever its case."""
    check: Callable[[Facts], bool] | None = None
    room: Literal["left", "none"] | None = None
    """Whether the task's policy lets `grows` grow further, or has reached its cap."""

    def matches(self, facts: Facts, room: str | None) -> bool:
        return (
            self.stage in (None, facts.stage)
            and self.stopped in (None, facts.stopped)
            and (
                not self.reasons
                or not {facts.reason, facts.disruption}.isdisjoint(self.reasons.split())
            )
            and (self.http is None or facts.http_status in self.http)
            and (self.exit_codes is None or facts.exit_code in self.exit_codes)
            and re.search(self.text, facts.message, re.IGNORECASE | re.DOTALL) is not None
            and (self.check is None or self.check(facts))
            and self.room in (None, room)
        )


def applies(custom: CustomRule, facts: Facts, built_in: Rule) -> bool:
    """Whether a custom rule overrides the built-in one that matched."""
    if custom.reasons:
        if {facts.reason, facts.disruption, built_in.name}.isdisjoint(custom.reasons):
            return False
    elif custom.exit_codes or custom.log:
        # A preempted task exits 137 and may log anything, but that is not what the rule is about.
        own = facts.reason in _OWN_FAILURES and not (facts.disruption or facts.stopped)
        if not own or facts.declared or facts.retry_after is not None:
            return False
    return (
        (not custom.exit_codes or facts.exit_code in custom.exit_codes)
        and (not custom.log or custom.log in facts.log_matches)
        and (not custom.message or occurs(custom.message, facts.message))
    )

"""What a failure rule consists of, and when it matches."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Final, Literal

from refloat.common.regex import occurs
from refloat.plan.model import CustomRule
from refloat.protocol.events import Facts, Stage, StopCause

_OWN_FAILURES: Final = ("Error", "OOMKilled", "ResourceFailed")
"""The reasons that mean that the task's own code ran and failed."""


@dataclass(frozen=True)
class Rule:
    """A condition on an attempt's facts, and the verdict that follows from it.

    The fields from `stage` on are the conditions. A rule matches when all that it sets hold.
    """

    name: str
    """Users see it in `refloat why`, and can name it in their own rules, so it never changes."""
    verdict: Literal["fatal", "system", "user"]
    situation: str
    """What has happened, for the docs. It is also the message if the facts have none."""
    advice: str
    """What the user should do, unless the facts bring a more exact fix."""
    grace: float = 0
    """How many seconds an attempt may wait in this situation before the verdict applies."""
    free: bool = False
    """Whether the next attempt is due at once, and spends no budget."""
    avoids_host: bool = False
    """Whether the next attempt prefers another host, as it does after any `system` verdict."""
    grows: str | None = None
    """The resource that ran out, which the task's retry policy may increase."""
    at_submission: Literal["certain", "missing"] | None = None
    """Whether a dry run that meets this situation rejects the run, despite the grace period.

    With `certain` it always does. With `missing` it does unless another node of the run could
    create what is missing.
    """

    stage: Stage | None = None
    stopped: StopCause | None = None
    reasons: str = ""
    """Any of these reasons, separated by spaces. The reason of a disruption counts too."""
    http: Container[int | None] | None = None
    exit_codes: Container[int | None] | None = None
    text: str = ""
    """A regular expression to find in the message, ignoring case."""
    check: Callable[[Facts], bool] | None = None
    """Any condition that the other fields cannot state."""
    growth: Literal["left", "none"] | None = None
    """Whether the policy has growth `left` for the resource in `grows`, or `none` any more."""

    def matches(self, facts: Facts, growth: str | None) -> bool:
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
            and self.growth in (None, growth)
        )


def overrides(custom: CustomRule, facts: Facts, built_in: Rule) -> bool:
    """Whether a task's or the operator's rule replaces the built-in one that matched."""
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

"""What a rule is, and when it matches."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Literal

from refloat.events import Facts, Stage, StopCause


@dataclass(frozen=True)
class Rule:
    """It matches when every condition that it sets holds."""

    name: str
    verdict: Literal["fatal", "system", "user"]
    situation: str
    advice: str
    grace: float = 0
    """How long an attempt that has not started may wait before the verdict falls."""
    free: bool = False
    """The retry spends no budget and is due at once."""

    stage: Stage | None = None
    stopped: StopCause | None = None
    reasons: str = ""
    """Separated by spaces."""
    http: Container[int | None] | None = None
    exit_codes: Container[int | None] | None = None
    text: str = ""
    """A pattern to find in the message, whatever its case."""
    check: Callable[[Facts], bool] | None = None

    def matches(self, facts: Facts) -> bool:
        return (
            self.stage in (None, facts.stage)
            and self.stopped in (None, facts.stopped)
            and (not self.reasons or facts.reason in self.reasons.split())
            and (self.http is None or facts.http_status in self.http)
            and (self.exit_codes is None or facts.exit_code in self.exit_codes)
            and re.search(self.text, facts.message, re.IGNORECASE | re.DOTALL) is not None
            and (self.check is None or self.check(facts))
        )

"""What a pipeline says about running unattended: when it starts, and who is told of its runs.

These are part of its plan, and take effect once the pipeline is deployed.
"""

from datetime import datetime
from typing import Final, Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Model
from refloat.plan.terms import Term

TriggerKind: TypeAlias = Literal["cron", "every", "run", "event", "files"]
Overlap: TypeAlias = Literal["skip", "queue", "allow", "replace"]
EndState: TypeAlias = Literal["succeeded", "failed", "cancelled", "rejected"]
NotifiedState: TypeAlias = Literal[EndState, "waiting", "stuck"]
PIPELINE_NAME_PATTERN: Final = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
EVENT_NAME_PATTERN: Final = r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63}){0,7}"


class Trigger(Model):
    """One reason to start a run. Its terms can read `trigger`."""

    kind: TriggerKind
    cron: list[str] = Field(default_factory=list)
    """It fires once at each time that any of these gives. Of six fields, the first is the second.
    """
    timezone: str = "UTC"
    every: float | None = None
    """The seconds between firings, or for `files` between looks."""
    source: str = ""
    """The name of the run or of the event, or the pattern of the files."""
    states: list[EndState] = Field(default_factory=list)
    when: Term | None = None
    params: dict[str, Term] = Field(default_factory=dict)
    overlap: Overlap = "skip"
    at_once: int = 1
    """How many of its runs may be under way before `overlap` applies."""
    catch_up: float | None = None
    """How many seconds back a missed time is still run. None sets no limit."""
    latest_only: bool = True
    """Whether only the last of several missed times is run."""
    keeps_times: bool = False
    """Whether a time that cannot be run waits, where it would otherwise be dropped.

    That is one in a pause, one that finds `at_once` runs under way, and one between `starts_at` and
    the deploy. `catch_up` and `latest_only` still apply.
    """
    starts_at: datetime | None = None
    """No time before this counts, and an interval is counted from it."""
    ends_at: datetime | None = None

    @property
    def is_schedule(self) -> bool:
        return self.kind in ("cron", "every")


class SecretKey(Model):
    name: str
    key: str


class NotifyRule(Model):
    """Whom to tell when a run is in one of `states`."""

    states: list[NotifiedState]
    by: Literal["webhook", "apprise"]
    address: str | SecretKey
    stuck_after: float = 900
    """For how many seconds a run must have been held up to count as stuck."""

"""What the catalog stores for each pipeline, and the messages that only Refloat sends about it.

These are part of the stored format. bus/catalog.py reads and writes them.
"""

from datetime import datetime, timedelta
from typing import Final, Literal

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.triggers import NotifyRule, Trigger
from refloat.protocol.events import Message, RunSubmitted
from refloat.protocol.pipelines import Firing, Notification, PipelineVersion
from refloat.protocol.projects import ProjectName

ON_TIME: Final = timedelta(minutes=1)
"""An occasion that is older than this was missed."""
WAS_PAUSED: Final = "the pipeline was paused"
CONDITION_IS_FALSE: Final = "its condition is false"
NOT_WANTED: Final = (WAS_PAUSED, CONDITION_IS_FALSE)
"""The reasons for skipping a firing that are no trouble."""


class Version(PipelineVersion):
    """`digest` also names the blob that holds its submission."""

    is_verified: bool = False
    """Whether the gateway vouches for `by`, who must then be allowed to run at each firing."""
    notify: list[NotifyRule] = Field(default_factory=list)
    options: dict[str, Json] = Field(default_factory=dict)
    """The fields of its request that gave it triggers. Deploying it again repeats them."""


class ArmedTrigger(Model):
    """A trigger of a stored pipeline. It keeps its id while it waits for the same thing."""

    id: str
    trigger: Trigger
    since: datetime
    """Nothing that happened until then fires it."""
    copies: str | None = None
    """For a backfill, the id of its schedule."""

    @property
    def backfill(self) -> bool:
        return self.copies is not None


class Entry(Model):
    """A stored pipeline. All that a deploy changes is in it, so one compare-and-swap does that."""

    project: str
    name: str
    uid: str
    """Tells apart pipelines that had the same name. Its other keys and its content go by this."""
    latest: Version
    triggers: list[ArmedTrigger] = Field(default_factory=list)
    paused: bool = False
    unpaused_at: datetime | None = None
    deleted: bool = False
    """An entry stays after an undeploy, so that no version's number is ever used twice."""

    @property
    def key(self) -> tuple[str, str]:
        return self.project, self.name

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.latest.number}"

    @property
    def owner(self) -> str:
        """The name under which it owns blobs and content. No run can have it as its id."""
        return f"_pipeline-{self.uid}"


class Started(Model):
    """A trigger's run that may still be under way."""

    run_id: str
    time: datetime
    decided_at: datetime


class Occasion(Model):
    """A scheduled time, a run's end, an event or a new file."""

    key: str
    """It is the same whenever and wherever this occasion is seen."""
    time: datetime
    source: str = ""
    values: dict[str, Json] = Field(default_factory=dict)
    """What expressions can read of it, besides its time."""
    chain: list[str] = Field(default_factory=list)
    is_late: bool = False
    was_queued: bool = False
    skip: str = ""
    """Why it is not to be run in any case."""
    fault: str = ""
    """Why it cannot be."""


class Pending(Model):
    """What is left to do for the newest firing. Whichever replica finds it does that."""

    submission: RunSubmitted
    replaces: list[str] = Field(default_factory=list)
    not_before: datetime | None = None


class TriggerCursor(Model):
    """How far one trigger has come."""

    done_until: datetime | None = None
    """A schedule's times up to this one are decided."""
    seen: list[str] = Field(default_factory=list)
    """A digest for each file that is decided."""
    fault: str = ""
    """Why the last look for files failed, if it did."""
    started: list[Started] = Field(default_factory=list)
    queued: list[Occasion] = Field(default_factory=list)
    """The events and the ends of runs that wait their turn. Times and files wait where they are."""
    pending: Pending | None = None
    firings: dict[str, Firing] = Field(default_factory=dict)
    """The latest, in order, each by a digest of its occasion."""


class StoreRequest(Model):
    """Asks an executor to list the files of a `pattern`, or to keep or give up content."""

    action: Literal["list", "keep", "release"]
    project: ProjectName = DEFAULT_PROJECT
    pattern: str = ""
    owner: str = ""
    digests: list[str] = Field(default_factory=list)


class Listing(Model):
    files: list[tuple[str, int, str]] = Field(default_factory=list)
    """The URI, the size and the version of each, in the order of their names."""
    error: str = ""


class NotificationRequest(Message):
    """A notification on its way. A digest names the receiver, whose address may be secret."""

    type: Literal["NotificationRequest"] = "NotificationRequest"
    notification: Notification
    receiver: str
    created_at: datetime


def decided_until(entry: Entry, armed: ArmedTrigger, cursor: TriggerCursor) -> datetime:
    """The time after which a schedule's times are still to be fired or skipped."""
    trigger, after = armed.trigger, max(armed.since, cursor.done_until or armed.since)
    if armed.backfill:
        return after
    if not trigger.keeps_times:
        return max(after, entry.unpaused_at or after)
    if trigger.starts_at:
        return cursor.done_until or trigger.starts_at - timedelta(microseconds=1)
    return after


def with_params(submission: RunSubmitted, params: dict[str, Json]) -> dict[str, Json]:
    """A version's own values, with those of one run over them. Null counts as not given."""
    return submission.params | {name: value for name, value in params.items() if value is not None}

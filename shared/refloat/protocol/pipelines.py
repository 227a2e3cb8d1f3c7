"""The public messages about stored pipelines: requests to change one, and what is shown of it.

A request goes to the triggers service, which answers with a `StoredPipeline` or a `RequestRefused`.
"""

import re
from datetime import datetime
from typing import Final, Literal

from pydantic import AwareDatetime, ConfigDict, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.common.teams import DEFAULT_PROJECT
from refloat.plan.codebase import Codebase
from refloat.plan.model import BackendName
from refloat.plan.triggers import Overlap, Trigger, TriggerKind
from refloat.protocol.events import EncodedFile, Git, Labels, Message, Priority, Sender
from refloat.protocol.projects import ProjectName

RUN_HEADER: Final = "Refloat-Run"
"""On an event, the id of the run that publishes it. A circle of triggers is recognised by it."""
EVENT_BYTES: Final = 256 * 1024


class PipelineRequest(Message):
    """Pause, unpause or undeploy a stored pipeline."""

    model_config = ConfigDict(extra="forbid")

    type: SkipJsonSchema[str] = "PipelineRequest"
    run_id: SkipJsonSchema[str] = ""
    name: str
    project: ProjectName = DEFAULT_PROJECT
    by: Sender = ""
    """Who asks. The gateway fills this in, and a program on the bus is taken at its word."""
    is_verified: SkipJsonSchema[bool] = False
    """Whether `by` is a person or an API token that the gateway has verified."""


class DeployRequest(PipelineRequest):
    """Store a version of a pipeline, and start its triggers."""

    name: str = ""
    """By default it is the name that the source gives."""
    source: str
    params: dict[str, Json] = Field(default_factory=dict)
    files: dict[str, str | EncodedFile] = Field(default_factory=dict)
    pipelines: dict[str, str] = Field(default_factory=dict)
    backend: BackendName | None = None
    labels: Labels = Field(default_factory=dict)
    priority: Priority | None = None
    cron: str | None = None
    timezone: str | None = None
    git: Git | None = None
    codebase: SkipJsonSchema[Codebase | None] = None
    cache: SkipJsonSchema[bool] = True
    triggers: SkipJsonSchema[list[Trigger]] = Field(default_factory=list)
    """More triggers, for a format that states them apart from its source."""
    paused: SkipJsonSchema[bool | None] = None
    stored_version: SkipJsonSchema[str | None] = None
    """The stored version that `source` is, if it is one."""
    file_name: SkipJsonSchema[str] = ""
    """It names a pipeline whose source does not."""
    folder: SkipJsonSchema[str | None] = None
    """What a trigger's relative pattern starts from, if the executor is on the sender's machine."""


class BackfillRequest(PipelineRequest):
    """Run the scheduled times from `start` to `end`. A time without a zone is the trigger's."""

    start: datetime
    end: datetime
    """A date alone stands for the end of that day."""

    @field_validator("end", mode="before")
    @classmethod
    def _to_end_of_day(cls, given: object) -> object:
        is_date = isinstance(given, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", given)
        return f"{given}T23:59:59" if is_date else given


REQUESTS: Final[dict[str, type[PipelineRequest]]] = {
    "deploy": DeployRequest,
    "backfill": BackfillRequest,
    "pause": PipelineRequest,
    "unpause": PipelineRequest,
    "undeploy": PipelineRequest,
}
"""Each request's model by its verb, which is the last word of its subject and of its route."""


class RequestRefused(Model):
    """The request changed nothing. `code` says why for programs, and `message` for people."""

    code: str
    message: str
    problems: list[Problem] = Field(default_factory=list)


class Firing(Model):
    """One occasion on which a trigger was due, and what came of it."""

    project: str
    pipeline: str
    """The stored version, as `name@3`."""
    kind: TriggerKind
    time: AwareDatetime
    """The scheduled time, or when the run ended, the event came or the file was found."""
    source: str = ""
    """The id of that run, the event's name or the file's URI."""
    state: Literal["starting", "started", "skipped", "failed"]
    reason: str = ""
    run_id: str | None = None
    run_state: str | None = None
    """The state of that run, when this is read from the catalog and the run still exists."""
    backfill: bool = False
    decided_at: AwareDatetime


class TriggerStatus(Model):
    kind: TriggerKind
    description: str
    source: str = ""
    """The name of the run or of the event that it waits for, or the pattern of the files."""
    timezone: str
    overlap: Overlap
    queued: int = 0
    """How many events, or ends of runs, wait for its last run to end."""
    backfill: bool = False
    next_times: list[datetime] = Field(default_factory=list)
    """A schedule's next three times, in its own zone."""


class PipelineVersion(Model):
    number: int
    digest: str
    deployed_at: datetime
    by: str
    backend: BackendName
    params: dict[str, Json]
    """The values that it was deployed with."""
    git: Git | None = None


class StoredPipeline(Model):
    """A stored pipeline as it is now. In a list, it has only its last version and firing."""

    project: str
    name: str
    version: int
    paused: bool
    triggers: list[TriggerStatus]
    versions: list[PipelineVersion]
    """The latest hundred, the newest first."""
    firings: list[Firing]
    """The latest fifty of each trigger, the newest first."""
    notes: list[Problem] = Field(default_factory=list)
    """In the answer to a request, what it has done that may not be obvious."""
    changed: bool = False
    """In the answer to a request, whether it has changed anything."""


class Notification(Model):
    """What a webhook is sent. It may come twice, with the same `id`."""

    id: str
    state: Literal["succeeded", "failed", "cancelled", "rejected", "waiting", "stuck"]
    run_id: str | None
    """None if a trigger could not start its run."""
    project: str
    name: str
    pipeline: str | None = None
    node_id: str | None = None
    verdict: str | None = None
    rule: str | None = None
    message: str = ""
    exception: str = ""
    """The traceback of a Python step, or else the end of the task's log."""
    advice: str = ""
    link: str = ""
    text: str = ""
    """All of it, for people."""

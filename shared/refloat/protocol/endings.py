"""The message on the feed of endings, which is for programs that must hear of every run's end."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.protocol.events import Cause, Message, Triggered


class RunOfPipeline(Model):
    """The fields that say to which pipeline a run belongs."""

    name: str = ""
    pipeline: str | None = None
    """The stored version that it runs, as `name@3`. A resume with another source clears it."""
    revised_from: str | None = None
    """The stored version that it ran until such a resume. It still belongs to that pipeline."""

    @property
    def stored_version(self) -> str | None:
        return self.pipeline or self.revised_from

    @property
    def stored_as(self) -> str:
        """The name of its stored pipeline, if it has one."""
        return (self.stored_version or "").partition("@")[0]

    @property
    def pipeline_name(self) -> str:
        return self.stored_as or self.name


class RunEnded(RunOfPipeline, Message):
    """An epoch of a run has ended. The feed has this once, also after the run is deleted."""

    type: Literal["RunEnded"] = "RunEnded"
    run_uid: str
    """Tells apart runs that had the same id."""
    epoch: int
    project: str
    submitted_by: str
    state: Literal["succeeded", "failed", "cancelled", "rejected"]
    labels: dict[str, str]
    trigger: Triggered | None = None
    started_at: datetime
    """When the run was submitted."""
    resumed_at: datetime | None
    """When this epoch began, unless it is the first."""
    finished_at: datetime
    outputs: dict[str, Json] = Field(default_factory=dict)
    omitted_outputs: list[str] = Field(default_factory=list)
    """The outputs that were too large for this message."""
    cause: Cause | None = None
    problems: list[Problem] = Field(default_factory=list)
    """The first of the problems for which the run was rejected."""

"""The lineage of an output, as users see it. client/tracing_back.py works it out."""

from datetime import datetime

from pydantic import Field

from refloat.common.model import Json, Model
from refloat.protocol.events import Git
from refloat.runs.models import RunSummary


class Source(Model):
    """Where a value comes from: an attempt of a node, or a parameter of a run.

    With neither, it is the output of a run that has since been deleted.
    """

    run_id: str
    node_id: str | None = None
    attempt: int = 0
    output: str | None = None
    parameter: str | None = None


class Input(Model):
    name: str
    value: Json
    """A long value is cut, and is then text."""
    sources: list[Source]


class Fingerprint(Model):
    """Something outside the pipeline that an attempt ran with, such as an image."""

    kind: str
    name: str
    digest: str | None


class Maker(Model):
    """An attempt, or an approval, that had a part in the output."""

    run_id: str
    node_id: str
    attempt: int
    epoch: int
    finished_at: datetime
    git: Git | None = None
    """The commit that its run had in that epoch."""
    pipeline: str | None = None
    code: str = ""
    """Its function, its command or the start of its script."""
    approved_by: str = ""
    cached_from: Source | None = None
    """The attempt that really made its result. That one's entry has the code and the inputs."""
    inputs: list[Input] = Field(default_factory=list)
    after: list[Source] = Field(default_factory=list)
    """The nodes that it came after, whose side effects it may have read or which made its graph."""
    ran_with: list[Fingerprint] = Field(default_factory=list)


class Lineage(Model):
    run_id: str
    node_id: str | None
    output: str
    value: Json
    sources: list[Source]
    makers: list[Maker]
    """The nearest come first."""
    runs: list[RunSummary]
    """The runs of the makers, and those that triggered them."""
    notes: list[str]
    """What is left out, and why."""

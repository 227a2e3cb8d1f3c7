"""The entries of the audit trail, which says who did what. It outlives runs and pipelines."""

from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import Field

from refloat.common.model import Model
from refloat.protocol import events
from refloat.protocol.events import Event

Action: TypeAlias = Literal[
    "submitted", "retried", "cancelled", "approved", "rejected", "deleted", "deployed", "paused",
    "unpaused", "backfilled", "undeployed", "created", "revoked",
]  # fmt: skip


class AuditEntry(Model):
    time: datetime
    project: str
    by: str
    """It is empty if a program on the bus gave no name, and for a delete by retention."""
    action: Action
    kind: Literal["run", "pipeline", "token"]
    name: str
    """The run's id, or the name of the stored pipeline or of the token."""
    detail: str = ""


class AuditQuery(Model):
    by: str = Field("", description="Only what this person or token did.")
    name: str = Field("", description="Only what was done to this run, pipeline or token.")
    limit: int = Field(50, ge=1, le=1000)
    cursor: int | None = Field(None, ge=1)

    def fits(self, entry: AuditEntry) -> bool:
        return self.by in ("", entry.by) and self.name in ("", entry.name)


class AuditPage(Model):
    entries: list[AuditEntry]
    """The newest first."""
    next: int | None
    """The `cursor` for the next page."""


def entry_for(event: Event, project: str) -> AuditEntry | None:
    """The entry for a committed event, if somebody's command caused it."""
    action: Action
    match event:
        case events.RunSubmitted(trigger=trigger):
            fired = f"by its trigger: {trigger.kind} {trigger.source}".strip() if trigger else ""
            action, detail = "submitted", " ".join(filter(None, (event.pipeline, fired)))
        case events.RunResumed(revision=revision):
            action, detail = "retried", "with changes" if revision else ""
        case events.NodesResumed():
            action, detail = "retried", ", ".join(event.nodes[:5])
        case events.RunCancelRequested():
            action, detail = "cancelled", "by force" if event.force else ""
        case events.RunDeleteRequested():
            action, detail = "deleted", "by retention" if not event.command_id else ""
        case events.GateClosed(outcome="approved" | "rejected" as outcome):
            action, detail = outcome, ": ".join(filter(None, (event.node_id, event.comment)))
        case _:
            return None
    return AuditEntry(
        time=event.time,
        project=project,
        by=event.by,
        action=action,
        kind="run",
        name=event.run_id,
        detail=detail[:300],
    )

"""The routes that change runs, and the one that only checks a pipeline."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from refloat.client.sending import send_command
from refloat.common.model import Json, Model, utc_now
from refloat.common.problems import Problem
from refloat.plan.model import Backend
from refloat.protocol.commands import build_command, new_run_id
from refloat.protocol.events import (
    CommandId,
    EncodedFile,
    Forecast,
    RunCancelRequested,
    RunRetryRequested,
    RunSubmitted,
)
from refloat.runs.models import Run
from refloat_gateway.context import Ctx

router = APIRouter()


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    params: dict[str, Json] = Field(default_factory=dict)
    files: dict[str, str | EncodedFile] = Field(default_factory=dict)
    pipelines: dict[str, str] = Field(default_factory=dict)


class Submission(_Body):
    source: str
    run_id: str | None = None
    """The same submission under the same id starts nothing."""
    backend: Backend | None = None
    cache: bool = True
    trials: PositiveInt | None = None


class Check(_Body):
    source: str
    backend: Backend | None = None
    cluster: bool = False
    """Also make a dry run on Kubernetes."""


class Checked(Model):
    valid: bool
    problems: list[Problem]
    notes: list[Problem] = Field(default_factory=list)
    name: str = ""
    params: dict[str, Json] = Field(default_factory=dict)


class Retry(_Body):
    source: str | None = None
    from_nodes: list[str] = Field(default_factory=list)
    keep_nodes: list[str] = Field(default_factory=list)
    only_nodes: list[str] = Field(default_factory=list)
    trials: PositiveInt | None = None
    cache: bool | None = None
    if_epoch: int | None = None
    command_id: CommandId | None = None
    """A request that is sent again with the same id applies once."""
    dry_run: bool = False
    as_submitted: bool = False
    """Run the code that was submitted, even if its files have changed since."""


class Cancel(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    if_epoch: int | None = None
    command_id: CommandId | None = None
    """A request that is sent again with the same id applies once, and so spares `finally`."""


class Retried(Model):
    epoch: int
    forecast: list[Forecast] | None
    """For a dry run."""


@router.post("/runs", status_code=201)
async def submit(context: Ctx, body: Submission) -> Run:
    """Submit a pipeline.

    One that does not compile becomes a `rejected` run, with its `problems`.
    """
    fields: dict[str, Any] = dict(body)
    fields["backend"] = body.backend or context.settings.chosen_backend
    fields["run_id"] = new_run_id("run", utc_now()) if body.run_id is None else body.run_id
    command = build_command(RunSubmitted, **fields)
    await send_command(context.bus, command)
    return (await context.compiled(command.run_id)).run


@router.post("/check")
async def check(context: Ctx, body: Check) -> Checked:
    """Find every problem in a pipeline without running it."""
    fields: dict[str, Any] = dict(body) | {"run_id": "check"}
    fields["backend"] = "kubernetes" if fields.pop("cluster") else body.backend
    topology = context.bus.topology
    judged = compiled = await context.check(build_command(RunSubmitted, **fields))
    if compiled.plan and body.cluster:
        tried = await context.ask(topology.dry_run_requests, compiled, "executor.kubernetes")
        judged = await context.ask(topology.refusal_requests, tried, "retry")
    if judged.problems or compiled.plan is None:
        return Checked(valid=False, problems=judged.problems, params=compiled.params)
    return Checked(
        valid=True,
        problems=[],
        notes=compiled.plan.notes,
        name=compiled.plan.name,
        params=compiled.params,
    )


@router.post("/runs/{run_id}/retry")
async def retry(context: Ctx, run_id: str, body: Retry | None = None) -> Retried:
    """Resume a run, keeping each result that still holds.

    With `dry_run`, only tell what would run.
    """
    fields: dict[str, Any] = dict(body or Retry())
    if not fields.pop("as_submitted") and fields["source"] is None:
        await context.client.check_unchanged(run_id)
    command = build_command(RunRetryRequested, run_id=run_id, **fields)
    await context.ready_for(run_id)
    accepted = await send_command(context.bus, command)
    if not command.dry_run:
        await context.commanded(run_id)
    return Retried(epoch=accepted.epoch, forecast=accepted.forecast)


@router.post("/runs/{run_id}/cancel", status_code=204)
async def cancel(context: Ctx, run_id: str, body: Cancel | None = None) -> None:
    """Ask a run to stop. It ends once its attempts have. Asking again stops its `finally` too."""
    command = build_command(RunCancelRequested, run_id=run_id, **dict(body or Cancel()))
    await send_command(context.bus, command)
    await context.commanded(run_id)


@router.delete("/runs/{run_id}", status_code=204)
async def delete(context: Ctx, run_id: str) -> None:
    """Remove a run that has ended, with its logs and artifacts."""
    await context.client.delete(run_id)

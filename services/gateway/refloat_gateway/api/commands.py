"""The routes that change runs, and the one that only checks a pipeline.

A request's body has the fields of the command that it becomes, and is derived from that command's
model in `protocol/events.py`. A field that is added there appears here too.
"""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, create_model

from refloat.client.sending import send_command
from refloat.common.model import Json, Model, utc_now
from refloat.common.problems import Problem
from refloat.protocol.commands import build_command, new_run_id
from refloat.protocol.events import (
    Command,
    CommandId,
    Event,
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


def _body_of(command: type[Command], *, without: tuple[str, ...] = ()) -> type[BaseModel]:
    """A base class for a request's body, which has the fields that a caller may set in `command`.

    It never has the fields of every event, which the route or the scheduler fills in, nor `local`,
    which describes files that only a Python client can read.
    """
    left_out = {*Event.model_fields, "local", *without}
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in command.model_fields.items()
        if name not in left_out
    }
    return create_model(f"{command.__name__}Body", __base__=_Body, **fields)


# mypy cannot see into a base class that is made at run time.
class Submission(_body_of(RunSubmitted, without=("command_id", "if_epoch"))):  # type: ignore[misc]
    run_id: str | None = None
    """By default a new id. Sending the same submission under the same id again starts nothing."""


class Check(_body_of(RunSubmitted, without=("command_id", "if_epoch", "cache", "trials"))):  # type: ignore[misc]
    cluster: bool = False
    """Also make a dry run on Kubernetes."""


class Retry(_body_of(RunRetryRequested)):  # type: ignore[misc]
    command_id: CommandId | None = None
    """A request that is sent again with the same id is applied only once."""
    as_submitted: bool = False
    """Run the code that was submitted, even if its files have changed since."""


class Cancel(_body_of(RunCancelRequested)):  # type: ignore[misc]
    command_id: CommandId | None = None
    """A request that is sent again with the same id is applied only once, so `finally` goes on."""


class Checked(Model):
    valid: bool
    problems: list[Problem]
    notes: list[Problem] = Field(default_factory=list)
    name: str = ""
    params: dict[str, Json] = Field(default_factory=dict)


class Retried(Model):
    epoch: int
    forecast: list[Forecast] | None
    """What the resume would do with each node. It is given only with `dry_run`."""


@router.post("/runs", status_code=201)
async def submit(context: Ctx, body: Submission) -> Run:
    """Submit a pipeline.

    A pipeline that does not compile becomes a run whose state is `rejected`, with its `problems`.
    """
    fields: dict[str, Any] = dict(body)
    fields["backend"] = body.backend or context.settings.chosen_backend
    fields["run_id"] = new_run_id("run", utc_now()) if body.run_id is None else body.run_id
    command = build_command(RunSubmitted, **fields)
    await send_command(context.bus, command)
    return (await context.wait_until_compiled(command.run_id)).run


@router.post("/check")
async def check(context: Ctx, body: Check) -> Checked:
    """Find every problem in a pipeline without running it."""
    fields: dict[str, Any] = dict(body) | {"run_id": "check"}
    fields["backend"] = "kubernetes" if fields.pop("cluster") else body.backend
    topology = context.bus.topology
    judged = compiled = await context.check(build_command(RunSubmitted, **fields))
    if compiled.plan and body.cluster:
        # An executor makes the dry run, and the retry service says which refusals are certain.
        dry_run = await context.request(topology.dry_run_requests, compiled, "executor.kubernetes")
        judged = await context.request(topology.refusal_requests, dry_run, "retry")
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

    With `dry_run`, it changes nothing and returns a `forecast` of what would run.
    """
    fields: dict[str, Any] = dict(body or Retry())
    if not fields.pop("as_submitted") and fields["source"] is None:
        await context.client.check_unchanged(run_id)
    command = build_command(RunRetryRequested, run_id=run_id, **fields)
    await context.prepare_resume(run_id)
    accepted = await send_command(context.bus, command)
    if not command.dry_run:
        await context.after_command(run_id)
    return Retried(epoch=accepted.epoch, forecast=accepted.forecast)


@router.post("/runs/{run_id}/cancel", status_code=204)
async def cancel(context: Ctx, run_id: str, body: Cancel | None = None) -> None:
    """Ask a run to stop. It ends once its attempts have ended.

    A second request also stops the run's `finally` tasks.
    """
    command = build_command(RunCancelRequested, run_id=run_id, **dict(body or Cancel()))
    await send_command(context.bus, command)
    await context.after_command(run_id)


@router.delete("/runs/{run_id}", status_code=204)
async def delete(context: Ctx, run_id: str) -> None:
    """Remove a run that has ended, with its logs and artifacts."""
    await context.client.delete(run_id)

"""The routes that change runs, and the one that only checks a pipeline."""

from typing import Any, Final

from fastapi import APIRouter
from nats.errors import NoRespondersError
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from refloat.bus.presence import absence
from refloat.commands import build_command, new_run_id
from refloat.errors import Refused
from refloat.events import EncodedFile, Forecast, Message, RunRetryRequested, RunSubmitted
from refloat.messages import Compilation, CompileRequest
from refloat.model import Json, Model, utc_now
from refloat.plan import Backend
from refloat.problems import Problem
from refloat.results import Run
from refloat_gateway.context import Context, Ctx

router = APIRouter()

_CHECK_PATIENCE: Final = 45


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
    dry_run: bool = False


class Cancel(BaseModel):
    model_config = ConfigDict(extra="forbid")

    if_epoch: int | None = None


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
    await context.client._send(command)
    return (await context.compiled(command.run_id)).run


@router.post("/check")
async def check(context: Ctx, body: Check) -> Checked:
    """Find every problem in a pipeline without running it."""
    fields: dict[str, Any] = dict(body) | {"run_id": "check"}
    fields["backend"] = "kubernetes" if fields.pop("cluster") else body.backend
    request = CompileRequest(run_id="check", submission=build_command(RunSubmitted, **fields))
    topology = context.bus.topology
    judged = compiled = await _ask(context, topology.check_requests, request, "compiler")
    if compiled.plan and body.cluster:
        tried = await _ask(context, topology.dry_run_requests, compiled, "executor.kubernetes")
        judged = await _ask(context, topology.refusal_requests, tried, "retry")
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
    command = build_command(RunRetryRequested, run_id=run_id, **dict(body or Retry()))
    await context.ready_for(run_id)
    accepted = await context.client._send(command)
    if not command.dry_run:
        await context.commanded(run_id)
    return Retried(epoch=accepted.epoch, forecast=accepted.forecast)


@router.post("/runs/{run_id}/cancel", status_code=204)
async def cancel(context: Ctx, run_id: str, body: Cancel | None = None) -> None:
    """Ask a run to stop. It ends once its attempts have. Asking again stops its `finally` too."""
    await context.client.cancel(run_id, if_epoch=body.if_epoch if body else None)
    await context.commanded(run_id)


@router.delete("/runs/{run_id}", status_code=204)
async def delete(context: Ctx, run_id: str) -> None:
    """Remove a run that has ended, with its logs and artifacts."""
    await context.client.delete(run_id)


async def _ask(context: Context, subject: str, message: Message, role: str) -> Compilation:
    bus = context.bus
    try:
        reply = await bus.nc.request(subject, await bus.encode(message), _CHECK_PATIENCE)
    except NoRespondersError:
        raise Refused("absent", absence(role)) from None
    return Compilation.model_validate(await bus.decode(reply.data))

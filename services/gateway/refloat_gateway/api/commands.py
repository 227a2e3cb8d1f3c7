"""The routes that change runs, and the one that only checks a pipeline.

A request's body has the fields of the command that it becomes, and is derived from that command's
model in `protocol/events.py`. A field that is added there appears here too.
"""

import asyncio
from typing import Any, Final, Self

from fastapi import APIRouter
from pydantic import BaseModel, Field

from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.protocol.commands import build_command
from refloat.protocol.events import (
    Forecast,
    RunCancelRequested,
    RunDeleteRequested,
    RunRetryRequested,
    RunSubmitted,
)
from refloat.protocol.internal import Compilation
from refloat.runs.models import Run
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import body_of
from refloat_gateway.context import Ctx
from refloat_gateway.idempotency import Once

router = APIRouter()


# mypy cannot see into a base class that is made at run time.
class Submission(body_of(RunSubmitted, without=("if_epoch", "trigger"))):  # type: ignore[misc]
    run_id: str | None = None
    """By default a new id. Sending the same submission under the same id again starts nothing."""


_ONLY_FOR_A_RUN: Final = (
    "if_epoch",
    "by",
    "trigger",
    "cache",
    "reuse",
    "trials",
    "labels",
    "git",
    "priority",
)


class Check(body_of(RunSubmitted, without=_ONLY_FOR_A_RUN)):  # type: ignore[misc]
    cluster: bool = False
    """Also make a dry run on Kubernetes."""


class Retry(body_of(RunRetryRequested, without=("pipeline",))):  # type: ignore[misc]
    as_submitted: bool = False
    """Run the code that was submitted, even if its files have changed since."""


class Cancel(body_of(RunCancelRequested)):  # type: ignore[misc]
    pass


class Checked(Model):
    valid: bool
    problems: list[Problem]
    notes: list[Problem] = Field(default_factory=list)
    name: str = ""
    params: dict[str, Json] = Field(default_factory=dict)

    @classmethod
    def of(cls, compiled: Compilation) -> Self:
        if compiled.problems or (plan := compiled.plan) is None:
            return cls(valid=False, problems=compiled.problems, params=compiled.params)
        return cls(
            valid=True, problems=[], notes=plan.notes, name=plan.name, params=compiled.params
        )


class Retried(Model):
    epoch: int
    forecast: list[Forecast] | None
    """What the resume would do with each node. It is given only with `dry_run`."""


def _given(body: BaseModel) -> dict[str, Any]:
    """The fields that the request has. A missing `source` is an error, unlike an empty one."""
    return {name: getattr(body, name) for name in body.model_fields_set}


@router.post("/runs", status_code=201)
@needs("runner")
async def submit(context: Ctx, once: Once, body: Submission) -> Run:
    """Submit a pipeline's `source`, or the stored version that `pipeline` names.

    A pipeline that does not compile becomes a run whose state is `rejected`, with its `problems`.
    """
    fields, name = _given(body), (body.pipeline or "run").partition("@")[0]
    if not body.pipeline:  # A stored version has its own back end.
        fields["backend"] = body.backend or context.settings.chosen_backend
    fields["run_id"] = once.new_run_id(name) if body.run_id is None else body.run_id
    command = await asyncio.to_thread(build_command, RunSubmitted, **fields)
    await once.send(command)
    return await context.wait_until_compiled(command.run_id)


@router.post("/check")
@needs("runner")
async def check(context: Ctx, body: Check) -> Checked:
    """Find every problem in a pipeline without running it."""
    fields = _given(body)
    fields["backend"] = "kubernetes" if fields.pop("cluster", False) else body.backend
    return Checked.of(await context.check(fields, cluster=body.cluster))


@router.post("/runs/{run_id}/retry")
@needs("runner")
async def retry(context: Ctx, once: Once, run_id: str, body: Retry | None = None) -> Retried:
    """Resume a run, keeping each result that still holds.

    With `dry_run`, it changes nothing and returns a `forecast` of what would run.
    """
    fields: dict[str, Any] = dict(body or Retry())
    as_submitted = fields.pop("as_submitted")
    command = await asyncio.to_thread(build_command, RunRetryRequested, run_id=run_id, **fields)
    # A repeat must get the first request's answer, even if the files have changed since then.
    if not (as_submitted or once.is_repeat) and command.source is None:
        await context.check_local_files(run_id)
    await context.prepare_resume(run_id)
    if command.dry_run:  # It changes nothing, so it does not use up its key.
        accepted = await context.transport.send(command)
    else:
        accepted = await once.send(command)
        await context.after_command(run_id)
    return Retried(epoch=accepted.epoch, forecast=accepted.forecast)


@router.post("/runs/{run_id}/cancel", status_code=204)
@needs("runner")
async def cancel(context: Ctx, once: Once, run_id: str, body: Cancel | None = None) -> None:
    """Ask a run to stop. It ends once its attempts have ended.

    A second request, unless it has the same `Idempotency-Key`, also stops the `finally` tasks.
    With `force`, the run ends at once and they do not run.
    """
    command = build_command(RunCancelRequested, run_id=run_id, **dict(body or Cancel()))
    await once.send(command)
    await context.after_command(run_id)


@router.delete("/runs/{run_id}", status_code=204)
@needs("runner")
async def delete(once: Once, run_id: str) -> None:
    """Remove a run that has ended, with its logs and artifacts."""
    await once.send(build_command(RunDeleteRequested, run_id=run_id))

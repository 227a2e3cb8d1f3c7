"""The routes for stored pipelines. Those that only read need no triggers service.

A change is built here. `Client.deploy` would take a source or a parameter for
the path of a file on the gateway's machine.
"""

import asyncio
from typing import Annotated, Any, Final, TypeAlias

from fastapi import APIRouter, Query
from starlette.responses import PlainTextResponse

from refloat.bus.discovery import ROLES, not_running_message
from refloat.bus.pipeline_status import status_of
from refloat.client.unattended import build_request
from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json, Model
from refloat.common.problems import Problem
from refloat.protocol.commands import build_command
from refloat.protocol.events import RunSubmitted
from refloat.protocol.pipelines import (
    BackfillRequest,
    DeployRequest,
    PipelineRequest,
    StoredPipeline,
)
from refloat_gateway.auth.roles import needs
from refloat_gateway.bodies import Body, body_of
from refloat_gateway.context import Context, Ctx
from refloat_gateway.idempotency import Change, Once

router = APIRouter()

_ONLY_FOR_CLIENTS: Final = ("codebase", "cache", "triggers", "paused", "file_name", "folder")
_NOT_FIRING: Final = "triggers fire only while `refloat up` is running, and it is not"
_Version: TypeAlias = Annotated[
    int | None, Query(ge=1, lt=10**9, description="By default the latest.")
]


# mypy cannot see into a base class that is made at run time.
class Deployment(body_of(DeployRequest, without=_ONLY_FOR_CLIENTS)):  # type: ignore[misc]
    pass


class Backfill(Body):
    start: str
    """A date or a time, such as 2026-03-01T02:00. Without a zone it is the schedule's."""
    end: str
    """The last time to run. A date alone stands for the end of that day."""


class NoFields(Body):
    """The request needs no body, and one with any field is refused."""


class PipelinePage(Model):
    pipelines: list[StoredPipeline]
    total: int


class Parameter(Model):
    """`required` says whether a run must give it. If not, it has `default` unless the run does."""

    type: str
    required: bool
    default: Json


class Parameters(Model):
    pipeline: str
    params: dict[str, Parameter]


@router.get("/pipelines")
@needs("viewer")
async def list_pipelines(
    context: Ctx,
    search: Annotated[str, Query(description="Part of the name.")] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> PipelinePage:
    """List the stored pipelines by name, each with only its last version and firing."""
    found = [
        each
        for each in (await context.catalog.of(context.project)).values()
        if search.lower() in each.name.lower()
    ]
    page = (status_of(context.bus, each, is_brief=True) for each in found[offset : offset + limit])
    return PipelinePage(pipelines=await asyncio.gather(*page), total=len(found))


@router.get("/pipelines/{name}")
@needs("viewer")
async def get_pipeline(context: Ctx, name: str) -> StoredPipeline:
    """A stored pipeline, with its triggers and its latest versions and firings."""
    return await context.transport.pipeline(name)


@router.get("/pipelines/{name}/source", response_class=PlainTextResponse)
@needs("viewer")
async def get_pipeline_source(context: Ctx, name: str, version: _Version = None) -> str:
    """A version's text, as it was deployed."""
    reference = await _reference(context, name, version)
    return (await context.transport.catalog.submission(reference)).source


@router.get("/pipelines/{name}/params")
@needs("viewer")
async def get_pipeline_params(context: Ctx, name: str, version: _Version = None) -> Parameters:
    """The parameters that a version declares. A value that it was deployed with is the default."""
    reference = await _reference(context, name, version)
    compiled = await context.check({"pipeline": reference}, deploying=True)
    if compiled.problems:
        message = f"{reference} no longer compiles. Correct it, and deploy it again."
        raise Refused("conflict", message, compiled.problems)
    values = compiled.params
    params = {
        n: Parameter(
            type=each.type, required=each.required and n not in values, default=values.get(n)
        )
        for n, each in compiled.declared.items()
    }
    return Parameters(pipeline=reference, params=params)


@router.post("/pipelines")
@needs("runner")
async def deploy(context: Ctx, once: Once, body: Deployment) -> StoredPipeline:
    """Store a version of a pipeline, unless it is the latest already, and start its triggers."""
    # Its parameters and labels must be fit for a run, and get the same messages if they are not.
    await asyncio.to_thread(build_command, RunSubmitted, run_id="deploy", **as_submission(body))
    fields = dict(body) | {"backend": body.backend or context.settings.chosen_backend}
    return await _change(
        context, once, "deploy", await asyncio.to_thread(build_request, DeployRequest, **fields)
    )


@router.post("/pipelines/{name}/pause")
@needs("runner")
async def pause(context: Ctx, once: Once, name: str, _: NoFields | None = None) -> StoredPipeline:
    """Stop a pipeline's triggers and backfills. The runs that are under way go on."""
    return await _change(context, once, "pause", build_request(PipelineRequest, name=name))


@router.post("/pipelines/{name}/unpause")
@needs("runner")
async def unpause(context: Ctx, once: Once, name: str, _: NoFields | None = None) -> StoredPipeline:
    """Start its triggers again. The times that passed meanwhile are not run."""
    return await _change(context, once, "unpause", build_request(PipelineRequest, name=name))


@router.post("/pipelines/{name}/backfill")
@needs("runner")
async def backfill(context: Ctx, once: Once, name: str, body: Backfill) -> StoredPipeline:
    """Run each scheduled time from `start` to `end`, unless this version has a run for it."""
    request = build_request(BackfillRequest, name=name, **dict(body))
    return await _change(context, once, "backfill", request)


@router.delete("/pipelines/{name}")
@needs("runner")
async def undeploy(context: Ctx, once: Once, name: str) -> StoredPipeline:
    """Remove a stored pipeline with all its versions. Its runs stay."""
    return await _change(context, once, "undeploy", build_request(PipelineRequest, name=name))


@router.get("/absences/triggers", include_in_schema=False)
@needs("a token")
async def why_nothing_fires(context: Ctx) -> list[str]:
    """For the dashboard: a message if nothing is firing the triggers."""
    if not context.may_fire():
        return [_NOT_FIRING]
    return await context.transport.absences(["triggers"])


def as_submission(body: Deployment) -> dict[str, Any]:
    """The fields of a deployment that each of its runs gets."""
    return {name: value for name, value in body if name in RunSubmitted.model_fields}


async def _reference(context: Context, name: str, version: int | None) -> str:
    entry, _ = await context.transport.catalog.entry(name)
    return f"{entry.name}@{version or entry.latest.number}"


async def _change(
    context: Context, once: Change, verb: str, request: PipelineRequest
) -> StoredPipeline:
    try:
        stored = await once.answer(StoredPipeline, lambda: context.transport.change(verb, request))
    except Unreachable as error:
        # Then the request has certainly changed nothing, which `unreachable` would leave open.
        if str(error) in map(not_running_message, ROLES):
            raise Refused("absent", str(error)) from None
        raise
    if (
        any(each.backfill or not stored.paused for each in stored.triggers)
        and not context.may_fire()
    ):
        stored.notes.append(Problem(path="", message=_NOT_FIRING))
    return stored

"""The routes that only the dashboard's pages use. They are not part of the public API."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Final, Literal

from fastapi import APIRouter, Query
from starlette.responses import Response

from refloat.client import downloads
from refloat.client.reading import run_with_node
from refloat.common.errors import Refused
from refloat.common.model import Model, utc_now
from refloat.common.problems import quote
from refloat.common.values import valid_unicode
from refloat.protocol.internal import Reports
from refloat.runs.listing import Row
from refloat.runs.models import Run, find_attempt
from refloat.runs.views import NodeDetail
from refloat_gateway import attention
from refloat_gateway.api.files import as_download
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Context, Ctx

_FILES: Final = 500
_CHOICES: Final = 200

router = APIRouter()


class File(Model):
    name: str
    size: int


class Listing(Model):
    """An artifact's files. If it is one file, that has no name."""

    files: list[File]
    total: int


class Choices(Model):
    """What the filters of the list of runs offer, the most recently used first."""

    names: list[str]
    submitters: list[str]
    labels: list[str]


@router.get("/attention")
@needs("viewer")
async def what_needs_attention(
    context: Ctx, days: Annotated[int, Query(ge=1, le=366)] = 7, by: str = ""
) -> attention.Attention:
    return await attention.gather(context, utc_now() - timedelta(days=days), by)


@router.get("/halted")
@needs("viewer")
async def list_halted(context: Ctx) -> dict[str, Literal["interrupted", "stuck"]]:
    return await attention.halted_runs(context, await context.reader.every_row())


@router.get("/runs/{run_id}/approvals")
@needs("viewer")
async def list_approvals(context: Ctx, run_id: str) -> list[attention.WaitingApproval]:
    return await attention.approvals_of(context, await context.reader.summary(run_id))


@router.post("/runs/{run_id}/continue", status_code=204)
@needs("runner")
async def continue_run(context: Ctx, run_id: str) -> None:
    """Have `refloat ui` run the attempts of a run whose own command is gone."""
    await context.reader.summary(run_id)
    await context.check_local_files(run_id)
    await context.after_command(run_id)


@router.get("/choices")
@needs("viewer")
async def list_choices(context: Ctx) -> Choices:
    def choices(rows: list[Row]) -> Choices:
        names = dict.fromkeys(row.pipeline_name for row in rows)
        submitters = dict.fromkeys(row.submitted_by for row in rows)
        labels = dict.fromkeys(f"{k}={v}" for row in rows[:1000] for k, v in row.labels.items())
        first = [list(filter(None, each))[:_CHOICES] for each in (names, submitters, labels)]
        return Choices(names=first[0], submitters=first[1], labels=first[2])

    return await asyncio.to_thread(choices, await context.reader.every_row())


@router.get("/runs/{run_id}/media")
@needs("viewer")
async def get_media(context: Ctx, run_id: str, node: str) -> dict[str, str]:
    """The extensions by which a node's outputs are shown, where its pipeline gives them."""
    task = (await context.reader.node(run_id, node)).task
    return task.media if task else {}


@router.get("/runs/{run_id}/reports")
@needs("viewer")
async def get_reports(
    context: Ctx,
    run_id: str,
    node: str,
    attempt: int | None = None,
    offset: Annotated[int, Query(ge=0, le=2**62)] = 0,
) -> Reports:
    """The metrics that an attempt has reported, or the attempt that made its cached result."""
    run = await run_with_node(context.reader, run_id, node)
    detail = run.nodes[0]
    assert isinstance(detail, NodeDetail)
    if attempt is None and (origin := detail.origin):
        with suppress(Refused):
            made = await run_with_node(context.reader, origin.run_id, origin.node_id)
            if made.run_uid == origin.run_uid:
                run, node, attempt = made, origin.node_id, origin.attempt
    if attempt is None and (detail.cached_from or not detail.attempts):
        return Reports(rows=[], offset=0, has_more=False)
    collector = detail.collector
    if collector and detail.task and detail.task.step:
        collector = collector.for_step()
    is_in_log = collector and not (collector.path or collector.only_reports)
    answer = await downloads.ask_about_log(
        context.transport,
        run,
        node,
        find_attempt(run, node, attempt).number,
        wanted="reports",
        offset=offset,
        collector=collector.model_dump() if collector and is_in_log else None,
    )
    return Reports.model_validate_json(answer)


@router.get("/runs/{run_id}/artifact/files")
@needs("viewer")
async def list_files(context: Ctx, run_id: str, uri: str) -> Listing:
    files = [member for member, _ in await _entries(context, run_id, uri) if member.is_file]
    listed = [File(name=valid_unicode(each.name), size=each.size or 0) for each in files[:_FILES]]
    return Listing(files=listed, total=len(files))


@router.get("/runs/{run_id}/artifact", response_class=Response)
@needs("viewer")
async def download_artifact(context: Ctx, run_id: str, uri: str, file: str = "") -> Response:
    """An artifact that the run has made or was given, or one file of it."""
    entries = await _entries(context, run_id, uri)
    if file and not (entries := [e for e in entries if e[0].name == file and e[0].is_file]):
        raise Refused("not_found", f"the artifact has no file {quote(file)}.")
    return await as_download((file or uri).rpartition("/")[2], entries)


async def _entries(context: Context, run_id: str, uri: str) -> list[downloads.Entry]:
    run = Run(**dict(await context.reader.summary(run_id)))
    entries = downloads.artifact_entries(context.transport, run, uri, only_own=True)
    return [each async for each in entries]

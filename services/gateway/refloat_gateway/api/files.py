"""The routes for logs, manifests and artifacts, which are streamed from an executor.

What a task wrote is served as plain text or as a download, and never as HTML. A page from this
origin could read the dashboard's token.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from refloat.client import downloads
from refloat.client.reading import run_with_node
from refloat.common.errors import Refused
from refloat.protocol import tar
from refloat.runs.models import find_attempt
from refloat_gateway.auth.roles import needs
from refloat_gateway.context import Ctx

router = APIRouter()


@router.get("/runs/{run_id}/logs", response_class=PlainTextResponse)
@needs("viewer")
async def get_log(
    context: Ctx,
    run_id: str,
    node: str,
    attempt: Annotated[int | None, Query(description="By default the last.")] = None,
    offset: Annotated[int, Query(ge=0, le=2**62, description="The first byte to send.")] = 0,
) -> Response:
    """What an attempt has printed."""
    run = await run_with_node(context.reader, run_id, node)
    number = find_attempt(run, node, attempt).number
    chunks = downloads.read_record(context.transport, run, node, number, offset)
    return StreamingResponse(await _with_first_chunk_read(chunks), media_type="text/plain")


@router.get("/runs/{run_id}/manifest")
@needs("viewer")
async def get_manifest(
    context: Ctx, run_id: str, node: str, attempt: int | None = None
) -> Response:
    """The pod or the resource of an attempt, as it was sent to the cluster."""
    run = await run_with_node(context.reader, run_id, node)
    number = find_attempt(run, node, attempt).number
    chunks = downloads.read_record(context.transport, run, node, number, record="manifest")
    if not (data := b"".join([chunk async for chunk in chunks])):
        why = (
            "it ran as a process" if run.backend == "process" else "nothing was sent to the cluster"
        )
        raise Refused("not_found", f"{node} has no manifest: {why}.")
    return Response(data, media_type="application/json")


@router.get(
    "/runs/{run_id}/output",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
@needs("viewer")
async def download_output(
    context: Ctx,
    run_id: str,
    node: str,
    name: str,
    attempt: Annotated[int | None, Query(description="Take what this attempt wrote.")] = None,
) -> Response:
    """An output as a file. A folder, or a list of paths, comes as a tar archive."""
    run = await run_with_node(context.reader, run_id, node)
    value = downloads.find_output(run, node, name, attempt)
    entries = [entry async for entry in downloads.entries_of(context.transport, run, value)]
    stem = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    root, read_root = entries[0]
    if root.is_folder:
        filename, chunks = f"{stem}.tar", _tar(stem, entries)
    else:
        filename, chunks = stem, read_root()
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return StreamingResponse(
        await _with_first_chunk_read(chunks), media_type="application/octet-stream", headers=headers
    )


async def _with_first_chunk_read(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The same chunks, of which the first has been read already.

    An error in that read can still become the response's status, which is impossible once streaming
    has begun.
    """
    first = await anext(chunks, b"")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return whole()


async def _tar(top: str, entries: list[downloads.Entry]) -> AsyncIterator[bytes]:
    for member, content in entries:
        yield tar.header(member, f"{top}/{member.name}".rstrip("/"), umask=0o022)
        if member.size:
            async for chunk in content():
                yield chunk
            yield tar.padding(member)
        await asyncio.sleep(0)  # Folders and empty files need no request that would let others in.
    yield tar.END_OF_ARCHIVE

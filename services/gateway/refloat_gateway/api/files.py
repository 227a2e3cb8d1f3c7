"""The routes for logs, manifests, artifacts and code, which are streamed from an executor.

What a task wrote is served as plain text or as a download, and never as HTML. A page from this
origin could read the dashboard's token.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from refloat.client import downloads
from refloat.client.code_download import code_entries
from refloat.client.reading import run_with_node
from refloat.common.errors import Refused
from refloat.protocol import tar
from refloat.runs.models import find_attempt
from refloat.runs.outputs import find_output, find_run_output, is_loop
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
    tail: Annotated[int | None, Query(ge=0, description="Send only so many of the last.")] = None,
) -> Response:
    """What an attempt has printed. The header `Refloat-Offset` says where the answer begins."""
    run = await run_with_node(context.reader, run_id, node)
    number = find_attempt(run, node, attempt).number
    if tail is not None:
        size = await downloads.ask_about_log(context.transport, run, node, number, wanted="size")
        offset = max(offset, int(size) - tail)
    chunks = downloads.read_record(context.transport, run, node, number, offset)
    headers = {"Refloat-Offset": str(offset)}
    return StreamingResponse(
        await _with_first_chunk_read(chunks), media_type="text/plain", headers=headers
    )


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
    name: str,
    node: Annotated[str | None, Query(description="Without it, an output of the run.")] = None,
    attempt: Annotated[int | None, Query(description="Take what this attempt wrote.")] = None,
) -> Response:
    """An output as a file. A folder, or a list of paths, comes as a tar archive."""
    if node is not None:
        run = await run_with_node(context.reader, run_id, node)
        value = find_output(run, node, name, attempt)
    elif attempt is None:
        value = find_run_output(run := await context.reader.overview(run_id), name)
    else:
        raise Refused("invalid", "attempt: a run's output has none. Give `node` too.")
    entries = downloads.entries_of(context.transport, run, value, numbered=is_loop(run, node))
    return await as_download(downloads.name_of(value) or name, [each async for each in entries])


@router.get(
    "/runs/{run_id}/files",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
@needs("viewer")
async def download_code(
    context: Ctx,
    run_id: str,
    epoch: Annotated[int | None, Query(description="By default the last.")] = None,
) -> Response:
    """The code that the run was sent with, as a tar archive."""
    entries = [entry async for entry in code_entries(context.transport, run_id, epoch)]
    return await as_download(run_id, entries)


async def as_download(name: str, entries: list[downloads.Entry]) -> Response:
    """The first of the entries is the file itself, or the folder that holds the others."""
    root, read_root = entries[0]
    stem = re.sub(r"[^\w.-]", "_", name)
    filename, chunks = (
        (f"{stem}.tar", _tar(stem, entries)) if root.is_folder else (stem, read_root())
    )
    given = f'filename="{filename}"' if stem.isascii() else f"filename*=UTF-8''{quote(filename)}"
    return StreamingResponse(
        await _with_first_chunk_read(chunks),
        media_type="application/octet-stream",
        headers={"Content-Disposition": f"attachment; {given}"},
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

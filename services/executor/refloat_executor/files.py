"""Serves logs and artifacts, a piece for each request."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Final

from faststream import Response
from pydantic_core import to_json

from refloat import limits
from refloat.bundles import inner_path
from refloat.downloads import ERROR_HEADER
from refloat.messages import FileRequest
from refloat.names import attempt_names
from refloat_executor.store import Store, read_piece

PIECE: Final = 384 * limits.KIB


async def serve(request: FileRequest, store: Store, folder: Path) -> Response:
    """`folder` is where the attempt would be if it were running here."""
    try:
        return Response(await asyncio.to_thread(_read, request, store, folder))
    except FileNotFoundError:
        message = (
            f"{request.uri} is not in {store.url}"
            if request.uri
            else "the task wrote no data for it"
        )
        return Response(message.encode(), headers={ERROR_HEADER: "not_found"})
    except Exception as error:  # Each fsspec store has errors of its own.
        return Response(f"cannot read the store: {error}".encode(), headers={ERROR_HEADER: "store"})


def _read(request: FileRequest, store: Store, folder: Path) -> bytes:
    base = attempt_names(request).folder
    if request.uri is None:
        with suppress(FileNotFoundError):
            return read_piece(folder / request.record, request.offset, PIECE)
        with suppress(FileNotFoundError):
            return store.read(f"{base}/{request.record}", request.offset, PIECE)
        return b""  # An empty log is not stored, and a process has no manifest.
    stored = store.key_of(request.uri)
    key = stored and inner_path(f"{stored}/{request.member or ''}")
    if key is None:
        raise FileNotFoundError
    if request.member is None:
        return to_json(store.members(key))[request.offset :][:PIECE]
    return store.read(key, request.offset, PIECE)

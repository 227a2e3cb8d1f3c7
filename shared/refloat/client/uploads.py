"""Uploads a file or a folder to the store, for a `path` parameter of a remote installation.

The data goes to one executor, in requests that are small enough for a NATS message, and for a
reverse proxy's usual limit of 1 MiB. A last request tells that executor to move it all into the
store.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from refloat.client.local_paths import readable_tree
from refloat.client.python_codebases import LocalCodebase
from refloat.client.transport import Transport
from refloat.common import limits
from refloat.common.errors import Refused, Unreachable
from refloat.plan.codebase import TOP
from refloat.plan.model import BackendName
from refloat.protocol.file_trees import Tree, content_digest
from refloat.protocol.internal import Piece, Upload

_REQUEST_BYTES: Final = 384 * limits.KIB
_TIMEOUT: Final = 60
_SLOWEST_STORE_SPEED: Final = limits.MIB
"""In bytes a second. It sets the last request's timeout, which covers storing everything."""


async def upload(transport: Transport, backend: BackendName | None, path: Path) -> str:
    """Upload `path`, and return the URI of the artifact that it has become."""
    tree = await asyncio.to_thread(readable_tree, path)
    return await _upload_tree(transport, backend, path, path.name or "data", tree, None)


async def upload_codebase(
    transport: Transport, backend: BackendName | None, local: LocalCodebase
) -> None:
    """Upload those parts of a codebase that the store lacks."""
    for tree in local.parts:
        offered = content_digest([member for member, _ in tree])
        uri = await _upload_tree(transport, backend, local.root, TOP, tree, offered)
        # A file may have changed since it was hashed, as a log does. What was sent counts.
        local.codebase.store, part, _ = uri.rsplit("/", 2)
        local.record(tree, part)


async def _upload_tree(
    transport: Transport,
    backend: BackendName | None,
    path: Path,
    name: str,
    tree: Tree,
    offered: str | None,
) -> str:
    try:
        executor = await transport.choose_executor(backend)
    except Unreachable as error:
        raise Unreachable(f"{path} cannot be uploaded: {error}") from None
    upload_id = secrets.token_hex(8)

    async def send(request: Upload, timeout: float) -> str:
        try:
            return await transport.upload(executor, request, timeout)
        except Refused as error:
            raise Refused(error.code, f"cannot upload {path}: {error.message}") from None

    if offered and (uri := await send(Upload(id=upload_id, finish=name, digest=offered), _TIMEOUT)):
        return uri
    batches = _batches(tree)
    while pieces := await asyncio.to_thread(next, batches, None):
        await send(Upload(id=upload_id, pieces=pieces), _TIMEOUT)
    size = sum(member.size or 0 for member, _ in tree)
    return await send(
        Upload(id=upload_id, finish=name), _TIMEOUT + len(tree) + size / _SLOWEST_STORE_SPEED
    )


def _batches(tree: Tree) -> Iterator[list[Piece]]:
    """Group the pieces into requests, so that many small files need few round trips."""
    batch, size = list[Piece](), 0
    for piece in _pieces(tree):
        cost = len(piece.data or b"") + len(piece.name) + 64  # 64 for the JSON around them.
        if batch and size + cost > _REQUEST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += cost
    yield batch


def _pieces(tree: Tree) -> Iterator[Piece]:
    for member, path in tree:
        if member.is_folder:
            yield Piece(name=member.name)
            continue
        with path.open("rb") as stream:
            offset, hasher = 0, hashlib.sha256()
            # An empty file needs one piece too. `or 1` below then ends the loop.
            while (data := stream.read(_REQUEST_BYTES)) or not offset:
                yield Piece(
                    name=member.name, offset=offset, data=data, executable=member.executable
                )
                offset += len(data) or 1
                hasher.update(data)
        member.digest = hasher.hexdigest()

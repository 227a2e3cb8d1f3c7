"""Uploads a file or a folder to the store, for a `path` parameter of a remote installation.

The data goes over NATS to one executor, in requests that are small enough for a NATS message. A
last request tells that executor to move it all into the store.
"""

import asyncio
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Final, get_args

from refloat.bus.connection import Bus
from refloat.bus.discovery import any_replica, not_running_message
from refloat.common import limits
from refloat.common.errors import Refused, Unreachable
from refloat.common.problems import Invalid
from refloat.plan.identity import digest
from refloat.plan.model import BackendName
from refloat.protocol.file_trees import Tree, list_tree
from refloat.protocol.internal import ERROR_HEADER, Piece, Upload

_REQUEST_BYTES: Final = 384 * limits.KIB
_TIMEOUT: Final = 60
_SLOWEST_STORE_SPEED: Final = limits.MIB
"""In bytes a second. It sets the last request's timeout, which covers storing everything."""


async def upload(bus: Bus, backend: BackendName | None, path: Path) -> str:
    """Upload `path`, and return the URI of the artifact that it has become."""
    tree = await asyncio.to_thread(_readable_tree, path)
    name = path.name or "data"
    roles = [f"executor.{each}" for each in ([backend] if backend else get_args(BackendName))]
    executors = [found for role in roles if (found := await any_replica(bus, role))]
    if not executors:
        raise Unreachable(f"{path} cannot be uploaded: {not_running_message(roles[0])}")
    subject = bus.topology.executor(executors[0].id, "upload")
    upload_id = secrets.token_hex(8)

    async def send(request: Upload, timeout: float) -> str:
        reply = await bus.nc.request(subject, request.model_dump_json().encode(), timeout)
        if reply.headers and ERROR_HEADER in reply.headers:
            raise Refused(
                reply.headers[ERROR_HEADER], f"cannot upload {path}: {reply.data.decode()}"
            )
        return reply.data.decode()

    batches = _batches(tree)
    while pieces := await asyncio.to_thread(next, batches, None):
        await send(Upload(id=upload_id, pieces=pieces), _TIMEOUT)
    size = sum(member.size or 0 for member, _ in tree)
    return await send(
        Upload(id=upload_id, finish=name), _TIMEOUT + len(tree) + size / _SLOWEST_STORE_SPEED
    )


def listing_digest(path: Path) -> str:
    """A digest of the names, sizes and times of the files, to tell cheaply if any has changed."""
    return digest(
        [
            [member.name, member.size, member.is_file and member.modified]
            for member, _ in _readable_tree(path)
        ]
    )


def _readable_tree(path: Path) -> Tree:
    """List what is at `path`. Raises Refused, before anything is sent, if any of it is unfit."""
    try:
        tree = list_tree({path.name or "data": path})
        for member, _ in tree:
            member.name.encode()  # Raises for a name that is not UTF-8.
    except Invalid as error:
        raise Refused("invalid", f"cannot upload {path}: {error.message}. {error.fix}") from None
    except (OSError, UnicodeEncodeError) as error:
        raise Refused("invalid", f"cannot upload {path}: {error}") from None
    if unreadable := [each for _, each in tree if not os.access(each, os.R_OK)]:
        raise Refused("invalid", f"cannot upload {path}: {unreadable[0]} may not be read.")
    return tree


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
            offset = 0
            # An empty file needs one piece too. `or 1` below then ends the loop.
            while (data := stream.read(_REQUEST_BYTES)) or not offset:
                yield Piece(
                    name=member.name, offset=offset, data=data, executable=member.executable
                )
                offset += len(data) or 1

"""Answers clients' requests for logs, manifests and artifacts, with one piece in each reply.

Clients have no access to the store, so they download through an executor, over the bus. A reply
that is an error has the header `ERROR_HEADER`.
"""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Final

from faststream import Response

from refloat.common import limits
from refloat.protocol.attempt_names import attempt_names, content_digests_in, run_folder
from refloat.protocol.bundles import inner_path
from refloat.protocol.internal import ERROR_HEADER, FileRequest, Member
from refloat_executor.storage import owners
from refloat_executor.storage.content import ContentStore, Damaged
from refloat_executor.storage.disk import read_piece
from refloat_executor.storage.owners import CONTENT

PIECE: Final = 384 * limits.KIB
"""The most bytes in one reply, which must fit in a NATS message."""


class _NotHere(FileNotFoundError):
    """An artifact that a retry would not bring here. The argument says why."""


async def serve(request: FileRequest, answer: Callable[[], bytes]) -> Response:
    """Reply with what `answer` reads, or with its error."""
    try:
        return Response(await asyncio.to_thread(answer))
    except (FileNotFoundError, Damaged) as error:
        message = "the task wrote no data for it"
        if isinstance(error, _NotHere):
            message = f"{request.uri} {error}"
        elif request.uri:
            what = error if isinstance(error, Damaged) else f"{request.uri} is not there"
            message = f"{what}. `refloat retry {request.run_id}` makes it again."
        return Response(message.encode(), headers={ERROR_HEADER: "not_found"})
    except Exception as error:  # Each fsspec driver raises its own error types.
        return Response(f"cannot read the store: {error}".encode(), headers={ERROR_HEADER: "store"})


def read(request: FileRequest, content: ContentStore, folder: Path) -> bytes:
    """One piece of a file. A running attempt's log is read from its local `folder`."""
    store, base = content.store, attempt_names(request).folder
    if request.uri is None:
        with suppress(FileNotFoundError):
            return read_piece(folder / request.record, request.offset, PIECE)
        with suppress(FileNotFoundError):
            return store.read(f"{base}/{request.record}", request.offset, PIECE)
        return b""  # An empty log is not stored, and a process has no manifest.
    if (key := store.key_of(request.uri)) is None:
        if "://" in request.uri and not content_digests_in(request.uri):
            raise _NotHere("is not in Refloat's store. Get it from where it is.")
        raise FileNotFoundError
    listing, place = None, content.locate(request.uri)
    if request.only_own and request.member is None:  # A file is asked for only after the list.
        owned, owner = place[0] if place else key.partition("/")[0], run_folder(request)
        if owned != owner and not owners.has(store, owner, owned):
            raise _NotHere(f"is no artifact of run {request.run_id}.")
    if place:
        key, listing = _download_listing(content, *place)
    if request.member is None:
        return _listing_json(listing or store.members(key))[request.offset :][:PIECE]
    if (member := inner_path(f"{key}/{request.member}")) is None:
        raise FileNotFoundError
    return store.read(member, request.offset, PIECE)


@lru_cache(8)
def _download_listing(content: ContentStore, digest: str, name: str) -> tuple[str, list[Member]]:
    """The key and the entries of what a download of the artifact `name` contains.

    That is the artifact itself, unless other files were stored beside it. Then it is a folder with
    all of them. The result is cached, because a download needs it for each piece.
    """
    listing = content.listing(digest)
    tops = [member.name for member in listing if "/" not in member.name and member.link is None]
    if len(tops) != 1:
        return f"{CONTENT}/{digest}", [Member(name="", size=None), *listing]
    top = name if name.startswith(f"{tops[0]}/") else tops[0]
    inside = [
        member.model_copy(update={"name": member.name.removeprefix(top).lstrip("/")})
        for member in listing
        if f"{member.name}/".startswith(f"{top}/")
    ]
    return f"{CONTENT}/{digest}/{top}", inside


def _listing_json(members: list[Member]) -> bytes:
    """Unlike pydantic's, this encoder escapes the bytes of a name that is not UTF-8."""
    return json.dumps([dict(member) for member in members]).encode()

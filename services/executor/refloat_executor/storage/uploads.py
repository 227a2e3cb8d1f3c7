"""Receives a client's file or folder into the content store, in one piece for each request.

The pieces are gathered in the executor's home folder, and stored with the last request. The upload
itself owns the content until a run is given it. An upload that no run uses is removed after a day.
All I/O here is blocking.
"""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from refloat.common.problems import Invalid, quote
from refloat.protocol.bundles import inner_path
from refloat.protocol.file_trees import check_depth, list_tree
from refloat.protocol.internal import Upload
from refloat.protocol.projects import SHARED
from refloat_executor.storage import disk, owners
from refloat_executor.storage.content import ContentStore
from refloat_executor.storage.store import Store

_UPLOADS: Final = f"{SHARED}/uploads"
_KEPT_SECONDS: Final = 86_400


def receive(upload: Upload, content: ContentStore, home: Path) -> str:
    """Handle one request. Returns the content's URI after the last one, and "" before that."""
    spool, owner = (
        home / "uploads" / f"{upload.project}.{upload.id}",
        f"{_UPLOADS}/{int(time.time())}-{upload.id}",
    )
    if upload.finish in (".", ".."):
        raise Invalid(f"the name {quote(upload.finish)} leads out of its folder")
    if upload.digest:
        is_there = content.store.exists(owners.listing_key(upload.digest))
        is_held = is_there and content.acquire(upload.digest, owner)
        return content.uri(upload.digest, upload.finish or "") if is_held else ""
    try:
        _write_pieces(upload, spool)
    except OSError:  # The client gives up, and half an upload would keep a full disk full.
        disk.discard(spool)
        raise
    if upload.finish is None:
        return ""
    remove_expired(content.store, home)
    try:
        tree = list_tree({upload.finish: spool / upload.finish}, spool.resolve())
        digest = content.put(tree, owner, {path for _, path in tree})
    finally:
        disk.discard(spool)
    return content.uri(digest, upload.finish)


def _write_pieces(upload: Upload, spool: Path) -> None:
    for piece in upload.pieces:
        if inner_path(piece.name) != piece.name:
            raise Invalid(f"the name {quote(piece.name)} leads out of its folder")
        check_depth(piece.name)
        path = spool / piece.name
        (path if piece.data is None else path.parent).mkdir(parents=True, exist_ok=True)
        if piece.data is not None:
            path.touch()  # It is never truncated, because a copy of any piece may come late.
            with path.open("r+b") as stream:
                stream.seek(piece.offset)
                stream.write(piece.data)
            path.chmod(0o700 if piece.executable else 0o600)


def release_oldest(store: Store, digest: str) -> None:
    """Remove the oldest upload that owns this content, because a run has become an owner.

    Any other upload of the same content stays, since it may be meant for a run that is still to
    come.
    """
    uploads = [each for each in owners.owners_of(store, digest) if each.startswith(f"{_UPLOADS}/")]
    if uploads:
        _remove(store, min(uploads))


def remove_expired(store: Store, home: Path) -> None:
    """Remove the uploads, finished or not, that are more than a day old."""
    limit = time.time() - _KEPT_SECONDS
    for name in store.names(_UPLOADS):
        if (began := re.match(r"\d+", name)) and int(began[0]) < limit:
            _remove(store, f"{_UPLOADS}/{name}")
    for spool in (home / "uploads").glob("*"):
        with suppress(FileNotFoundError):
            if spool.stat().st_mtime < limit:
                disk.discard(spool)


def _remove(store: Store, owner: str) -> None:
    owners.release_all(store, owner)
    store.remove(owner)

"""Keeps blobs in the bus's object store: bundles, large values, and messages too large to publish.

A blob's name is `<run id>/<digest of its content>`, so a blob never changes, and it is removed with
its run. The object store cannot list objects by prefix. Each blob therefore also has an empty
marker in the claims bucket, whose keys can be listed by run.

An object is a series of chunks on one subject, and then a message of metadata that names it. Any
NATS client can read these objects, but nats-py's own code is not used for them. It waits for ever
for a lost chunk, and if two write the same object, one cuts off its readers or leaves its chunks.

A check has no run. Its messages carry a made-up id, whose blobs are removed when the check ends.
"""

import asyncio
import base64
import hashlib
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Final

import nats.errors
from nats.js import JetStreamContext
from nats.js.errors import APIError
from pydantic import ValidationError
from pydantic_core import to_json

from refloat.bus.lookup import if_found
from refloat.bus.publisher import Publisher, SequenceConflict
from refloat.bus.topology import Topology
from refloat.common import limits
from refloat.common.model import Model, utc_now

_ERRORS: Final = (nats.errors.Error, TimeoutError, ConnectionError)
_CHUNK_BYTES: Final = 128 * limits.KIB
_WRITERS: Final = 8
"""How many of one message's blobs are written at once."""
_CHECK_ID: Final = re.compile(r"check--([0-9a-f]{8})-[0-9a-f]+")
"""The made-up id of a check, which holds the time at which the check began."""
_OWN_NAME: Final = re.compile(r"[\w-]+/[\w-]+", re.ASCII)
_ADOPTED: Final = "="
"""In a marker, this is followed by the name of a user's object, in base64."""
_CHECKS: Final = "_checks"
"""The markers of all checks are under this key, which cannot be a run's id."""
_CHECK_SECONDS: Final = 3600
"""No check takes this long, even by the clock of another machine."""


class Damaged(Exception):
    """A blob is not as it was written. The text completes a sentence that begins with its name."""


class _Metadata(Model):
    nuid: str = ""
    """The end of the subject of the object's chunks."""
    chunks: int = 0
    digest: str = ""
    deleted: bool = False


class BlobStore:
    def __init__(
        self,
        js: JetStreamContext,
        publisher: Publisher,
        topology: Topology,
        may_publish: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._may_publish = may_publish
        self._js = js
        self._publisher = publisher
        self._bucket = topology.blobs_bucket
        self._stream = f"OBJ_{self._bucket}"
        self._marker_stream = f"KV_{topology.claims_bucket}"
        self._marker_prefix = f"$KV.{topology.claims_bucket}.blobs"

    async def put(self, run_id: str, digest: str, data: bytes) -> str:
        """Store a blob unless all of it is there already, and return its name.

        The server is asked each time, because a delete or a rollback may have removed the blob.
        """
        name = f"{run_id}/{digest}"
        position, metadata = await self._look_up(name)
        if not (metadata and await self._has_every_chunk(metadata)):
            await self.register(name)
            await self._write(name, data, position)
        return name

    async def put_all(self, run_id: str, blobs: dict[str, bytes]) -> None:
        """Store blobs that are given by digest. After a failure, no further one is begun."""
        pending = list(blobs.items())

        async def work() -> None:
            try:
                while pending:
                    await self.put(run_id, *pending.pop())
            finally:
                pending.clear()

        writers = (work() for _ in range(min(_WRITERS, len(blobs))))
        for result in await asyncio.gather(*writers, return_exceptions=True):
            if result is not None:
                raise result

    async def _write(self, name: str, data: bytes, position: int) -> None:
        """Each writer has chunks of its own, and a compare-and-swap decides whose are kept."""
        nuid = f"{_chunk_prefix(name)}.{secrets.token_hex(8)}"
        starts, content = range(0, len(data), _CHUNK_BYTES), hashlib.sha256()
        may_be_stored = False
        try:
            for start in starts:
                content.update(chunk := data[start : start + _CHUNK_BYTES])
                await (await self._publisher.post(self._chunks(nuid), chunk))
            metadata = {
                "name": name, "bucket": self._bucket, "nuid": nuid, "size": len(data),
                "chunks": len(starts), "digest": f"SHA-256={_base64(content.digest())}",
                "mtime": utc_now(), "options": {"max_chunk_size": _CHUNK_BYTES},
            }  # fmt: skip
            may_be_stored = True
            about = self._metadata(name)
            await (await self._publisher.post(about, to_json(metadata), after=position))
        except (SequenceConflict, *_ERRORS) as error:
            # Chunks that stay behind, here or after a crash, go with the run.
            if not may_be_stored or isinstance(error, SequenceConflict | APIError):
                with suppress(*_ERRORS):
                    await self._js.purge_stream(self._stream, subject=self._chunks(nuid))
            if not isinstance(error, SequenceConflict):
                raise
            # A cluster also reports a conflict with a write that is under way, and may yet fail.
            if not await self._is_written_after(name, position):
                raise ConnectionError(f"another writer of {name!r} has not finished") from None

    async def _is_written_after(self, name: str, position: int) -> bool:
        for delay in (0, 0.1, 1):
            await asyncio.sleep(delay)
            if (await self._look_up(name))[0] > position:
                return True
        return False

    async def get(self, name: str) -> bytes | None:
        """Return a blob, or None if there is none. Raises Damaged."""
        position, metadata = await self._look_up(name)
        while metadata:
            try:
                return await self._read(metadata)
            except Damaged:
                # It may have been removed meanwhile, or replaced by a user's program.
                before, (position, metadata) = position, await self._look_up(name)
                if position == before:
                    raise
        return None

    async def _read(self, metadata: _Metadata) -> bytes:
        chunks, content, position = [], hashlib.sha256(), 0
        subject = self._chunks(metadata.nuid)
        for _ in range(metadata.chunks):
            chunk = await if_found(self._js.get_msg(self._stream, position + 1, subject, next=True))
            if chunk is None:
                raise Damaged("has lost a part of its data")
            chunks.append(chunk.data or b"")
            content.update(chunks[-1])
            position = chunk.seq or 0
        if metadata.digest.partition("=")[2].rstrip("=") != _base64(content.digest()).rstrip("="):
            raise Damaged("is damaged")
        return b"".join(chunks)

    async def _look_up(self, name: str) -> tuple[int, _Metadata | None]:
        """The position of a blob's metadata or 0, and the metadata if the blob exists."""
        stored = await if_found(self._js.get_last_msg(self._stream, self._metadata(name)))
        if stored is None:
            return 0, None
        try:
            metadata = _Metadata.model_validate_json(stored.data or b"")
        except ValidationError:
            metadata = _Metadata()  # It has no digest, so reading finds it damaged.
        return stored.seq or 0, None if metadata.deleted else metadata

    async def _has_every_chunk(self, metadata: _Metadata) -> bool:
        if not metadata.nuid:
            return False
        info = await self._js.stream_info(self._stream, self._chunks(metadata.nuid))
        return sum((info.state.subjects or {}).values()) == metadata.chunks

    async def register(self, name: str) -> None:
        """Write a blob's marker, so that the blob is found when its run is deleted."""
        await (await self._publisher.post(self._marker(name), b""))

    async def adopt(self, run_id: str, name: str) -> None:
        """Have an object that a user's program wrote, under any name, removed with a run."""
        if not await self._is_registered(name):
            await self.register(f"{run_id}/{_ADOPTED}{_base64(name.encode())}")

    async def disown(self, name: str, missing_run: str | None) -> None:
        """Remove the object of a refused command, unless it is Refloat's own, for another run."""
        if not await self._is_registered(name):
            for subject in await self._subjects_of_foreign(name):
                await self._js.purge_stream(self._stream, subject=subject)
        elif name.partition("/")[0] == missing_run:
            await self._remove([name])

    async def _is_registered(self, name: str) -> bool:
        if not _OWN_NAME.fullmatch(name):
            return False
        return bool(await if_found(self._js.get_last_msg(self._marker_stream, self._marker(name))))

    async def _subjects_of_foreign(self, name: str) -> list[str]:
        """An object's metadata, and its chunks if another client or release has written it."""
        _, metadata = await self._look_up(name)
        # Its writer chose the id, and a wildcard in that would purge the chunks of others.
        is_plain = metadata and re.fullmatch(r"[\w-]+", metadata.nuid)
        return [
            *([self._chunks(metadata.nuid)] if metadata and is_plain else []),
            self._metadata(name),
        ]

    async def discard(self, name: str) -> None:
        """Remove a blob that nobody will read again. If that fails, it goes with its run."""
        with suppress(*_ERRORS):
            await self._remove([name])

    @asynccontextmanager
    async def for_check(self) -> AsyncIterator[str]:
        """Give a run id for the messages of one check, and afterwards remove their blobs.

        It also removes what earlier checks left, because their process died or a reply came late.
        """
        now = int(time.time())
        check_id = f"check--{now:08x}-{secrets.token_hex(6)}"

        def is_over(name: str) -> bool:
            found = _CHECK_ID.match(name)
            return bool(
                found and (found[0] == check_id or int(found[1], 16) < now - _CHECK_SECONDS)
            )

        try:
            yield check_id
        finally:
            with suppress(*_ERRORS):
                await self._remove([*filter(is_over, await self._names(f"{_CHECKS}.>"))])

    async def subjects_of(self, run_id: str) -> list[tuple[str, str]]:
        """Return each stream and subject to purge in order to remove a run's blobs."""
        return await self._subjects(await self._names(f"{run_id}.*"), [f"{run_id}/*"])

    async def _remove(self, names: list[str]) -> None:
        # A user need not be permitted to purge. The blobs then go with their run, or in a patrol.
        if not (names and await self._may_publish(f"$JS.API.STREAM.PURGE.{self._stream}")):
            return
        for stream, subject in await self._subjects(names, names):
            await self._js.purge_stream(stream, subject=subject)

    async def _names(self, keys: str) -> list[str]:
        """The names of the blobs whose markers match the pattern `keys`."""
        info = await self._js.stream_info(self._marker_stream, f"{self._marker_prefix}.{keys}")
        return ["/".join(marker.split(".")[-2:]) for marker in info.state.subjects or ()]

    async def _subjects(self, names: list[str], patterns: list[str]) -> list[tuple[str, str]]:
        """`patterns` cover the `names`, and also the chunks of a write that was never finished.

        The markers come last, so that an interrupted purge finds the remaining blobs again.
        """
        subjects = []
        for name in names:
            _, is_adopted, given = name.partition(f"/{_ADOPTED}")
            real = base64.urlsafe_b64decode(given).decode() if is_adopted else name
            subjects += await self._subjects_of_foreign(real)
        subjects += (self._chunks(f"{_chunk_prefix(pattern)}.*") for pattern in patterns)
        return [
            *((self._stream, subject) for subject in subjects),
            *((self._marker_stream, self._marker(pattern)) for pattern in patterns),
        ]

    def _chunks(self, nuid: str) -> str:
        return f"$O.{self._bucket}.C.{nuid}"

    def _metadata(self, name: str) -> str:
        return f"$O.{self._bucket}.M.{_base64(name.encode())}"

    def _marker(self, name: str) -> str:
        group = f"{_CHECKS}." if _CHECK_ID.fullmatch(name.partition("/")[0]) else ""
        return f"{self._marker_prefix}.{group}{name.replace('/', '.')}"


def _chunk_prefix(name: str) -> str:
    return name.replace("/", ".")


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode()

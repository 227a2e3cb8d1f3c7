"""Keeps blobs in the bus's object store: bundles, and messages that are too large to publish.

A blob's name is `<run id>/<digest of its content>`, so a blob never changes, and it is removed with
its run. The object store cannot list objects by prefix. Each blob therefore also has an empty
marker in the claims bucket, whose keys can be listed by run.

A check has no run. Its messages carry a made-up id, whose blobs are removed when the check ends.
"""

import asyncio
import base64
import io
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Final

import nats.errors
from nats.js import JetStreamContext
from nats.js.errors import NotFoundError

from refloat.bus.publisher import Publisher
from refloat.bus.topology import Topology

_READ_TIMEOUT: Final = 30
_CHECK_ID: Final = re.compile(r"check--([0-9a-f]{8})-[0-9a-f]{6}")
"""The made-up id of a check, which holds the time at which the check began."""
_CHECKS: Final = "_checks"
"""The markers of all checks are under this key, which cannot be a run's id."""
_CHECK_SECONDS: Final = 3600
"""No check takes this long, even by the clock of another machine."""


class BlobStore:
    def __init__(self, js: JetStreamContext, publisher: Publisher, topology: Topology) -> None:
        self._js = js
        self._publisher = publisher
        self._bucket = topology.blobs_bucket
        self._marker_stream = f"KV_{topology.claims_bucket}"
        self._marker_prefix = f"$KV.{topology.claims_bucket}.blobs"

    async def put(self, run_id: str, digest: str, data: bytes) -> str:
        """Store a blob unless it is there already, and return its name."""
        store = await self._js.object_store(self._bucket)
        name = f"{run_id}/{digest}"
        try:
            await store.get_info(name)  # Writing it again would cut off whoever is reading it.
        except NotFoundError:
            await self.register(name)
            await store.put(name, data)
        return name

    async def get(self, name: str) -> bytes | None:
        store = await self._js.object_store(self._bucket)
        buffer = io.BytesIO()
        try:
            # nats-py hangs if a chunk is missing, and takes quadratic time without `writeinto`.
            async with asyncio.timeout(_READ_TIMEOUT):
                await store.get(name, writeinto=buffer)
        except NotFoundError:
            return None
        return buffer.getvalue()

    async def register(self, name: str) -> None:
        """Write a blob's marker, so that the blob is found when its run is deleted."""
        await (await self._publisher.post(self._marker(name), b""))

    async def discard(self, name: str) -> None:
        """Remove a blob that nobody will read again. If that fails, it goes with its run."""
        with suppress(nats.errors.Error, TimeoutError, ConnectionError):
            await self._remove([name])

    @asynccontextmanager
    async def for_check(self) -> AsyncIterator[str]:
        """Give a run id for the messages of one check, and afterwards remove their blobs.

        It also removes what earlier checks left, because their process died or a reply came late.
        """
        now = int(time.time())
        check_id = f"check--{now:08x}-{secrets.token_hex(3)}"

        def is_over(name: str) -> bool:
            found = _CHECK_ID.match(name)
            return bool(
                found and (found[0] == check_id or int(found[1], 16) < now - _CHECK_SECONDS)
            )

        try:
            yield check_id
        finally:
            with suppress(nats.errors.Error, TimeoutError, ConnectionError):
                await self._remove([*filter(is_over, await self._names(f"{_CHECKS}.>"))])

    async def subjects_of(self, run_id: str) -> list[tuple[str, str]]:
        """Return each stream and subject to purge in order to remove a run's blobs."""
        return await self._subjects(await self._names(f"{run_id}.*"))

    async def _remove(self, names: list[str]) -> None:
        for stream, subject in await self._subjects(names):
            await self._js.purge_stream(stream, subject=subject)

    async def _names(self, keys: str) -> list[str]:
        """The names of the blobs whose markers match the pattern `keys`."""
        info = await self._js.stream_info(self._marker_stream, f"{self._marker_prefix}.{keys}")
        return ["/".join(marker.split(".")[-2:]) for marker in info.state.subjects or ()]

    async def _subjects(self, names: list[str]) -> list[tuple[str, str]]:
        """The markers come last, so that an interrupted purge finds the remaining blobs again."""
        store = await self._js.object_store(self._bucket)
        subjects = []
        for name in names:
            # The object store keeps an object's chunks under `C`, and its metadata under `M`.
            with suppress(NotFoundError):
                subjects.append(f"$O.{self._bucket}.C.{(await store.get_info(name)).nuid}")
            subjects.append(metadata_subject(self._bucket, name))
        return [
            *((f"OBJ_{self._bucket}", subject) for subject in subjects),
            *((self._marker_stream, self._marker(name)) for name in names),
        ]

    def _marker(self, name: str) -> str:
        group = f"{_CHECKS}." if _CHECK_ID.fullmatch(name.partition("/")[0]) else ""
        return f"{self._marker_prefix}.{group}{name.replace('/', '.')}"


def metadata_subject(bucket: str, name: str) -> str:
    """The subject on which the object store keeps an object's metadata."""
    return f"$O.{bucket}.M.{base64.urlsafe_b64encode(name.encode()).decode()}"

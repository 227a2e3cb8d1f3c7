"""Keeps blobs in the bus's object store: bundles, and messages that are too large to publish.

A blob's name is `<run id>/<digest of its content>`, so a blob never changes, and it is removed with
its run. The object store cannot list objects by prefix. Each blob therefore also has an empty
marker in the claims bucket, whose keys can be listed by run.
"""

import asyncio
import base64
import io
from contextlib import suppress
from typing import Final

from nats.js import JetStreamContext
from nats.js.errors import NotFoundError

from refloat.bus.publisher import Publisher
from refloat.bus.topology import Topology

_READ_TIMEOUT: Final = 30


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
        subject = f"{self._marker_prefix}.{name.replace('/', '.')}"
        await (await self._publisher.post(subject, b""))

    async def subjects_of(self, run_id: str) -> list[tuple[str, str]]:
        """Return each stream and subject to purge in order to remove a run's blobs.

        The markers come last, so that an interrupted purge can find the remaining blobs again.
        """
        store = await self._js.object_store(self._bucket)
        info = await self._js.stream_info(self._marker_stream, f"{self._marker_prefix}.{run_id}.*")
        markers = list(info.state.subjects or ())
        subjects = []
        for marker in markers:
            name = f"{run_id}/{marker.rpartition('.')[2]}"
            # The object store keeps an object's chunks under `C`, and its metadata under `M`.
            with suppress(NotFoundError):
                subjects.append(f"$O.{self._bucket}.C.{(await store.get_info(name)).nuid}")
            encoded_name = base64.urlsafe_b64encode(name.encode()).decode()
            subjects.append(f"$O.{self._bucket}.M.{encoded_name}")
        return [
            *((f"OBJ_{self._bucket}", subject) for subject in subjects),
            *((self._marker_stream, marker) for marker in markers),
        ]

"""Removes orphans: this installation's objects that no attempt and no run needs any more.

An attempt normally removes its own objects. One stays behind when its executor dies at the wrong
moment, or when the API server refuses the delete. Every executor sweeps, which is safe because each
delete names the object's uid.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Final

import structlog

from refloat.bus.claims import Claims
from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.run_index import RunIndex
from refloat.common.model import Json
from refloat.config.operator_file import ANY
from refloat.plan.manifests import at
from refloat_executor.backends.kubernetes.client.api import ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.client.lists import list_all
from refloat_executor.backends.kubernetes.labels import (
    ATTEMPT,
    PROBE_UNTIL,
    RUN_ID,
    RUN_UID,
    STAYS,
    WORKER,
    has_generated_name,
    read_mark,
)
from refloat_executor.backends.kubernetes.pods import removal

_INTERVAL: Final = 120
"""Seconds between sweeps."""

log = structlog.get_logger()


class Sweeper:
    def __init__(self, cluster: Cluster, bus: Bus) -> None:
        self._cluster, self._claims, self._index = cluster, Claims(bus), RunIndex(bus)

    async def run(self) -> None:
        while True:
            with suppress(ApiError, *BUS_ERRORS):
                await self.sweep()
            await asyncio.sleep(_INTERVAL)

    async def sweep(self) -> None:
        removals = []
        async for collection, kind in self._collections():
            # An executor that may not list a kind has not created any of it either.
            with suppress(ApiError):
                cluster = self._cluster
                items, _ = await list_all(cluster.api, collection, cluster.installation_selector)
                for found in items:
                    if await self._is_orphan(kind | found):
                        path = join_path(collection, found["metadata"]["name"])
                        log.info("removing an orphan", path=path)
                        removals.append((path, found["metadata"]["uid"]))
        await asyncio.gather(*(removal.remove(self._cluster, *orphan) for orphan in removals))

    async def _collections(self) -> AsyncIterator[tuple[str, Json]]:
        """Yield the path of each collection to sweep, with its `apiVersion` and `kind`.

        The items of a list may lack those two fields.
        """
        cluster = self._cluster
        namespaces = {cluster.api.namespace, *cluster.config.current.allowed_namespaces} - {ANY}
        async for version, row in cluster.usable_resources():
            kind = {"apiVersion": version, "kind": row["kind"]}
            for namespace in namespaces:
                yield await cluster.collection(kind | {"metadata": {"namespace": namespace}}), kind

    async def _is_orphan(self, found: Json) -> bool:
        """Whether the object has outlived the attempt or the run that its kind's lifetime names."""
        if found["metadata"].get("deletionTimestamp"):
            return False
        if (until := read_mark(found, PROBE_UNTIL)).isdecimal():
            return int(until) < time.time()
        if read_mark(found, WORKER):
            run = await self._index.get(read_mark(found, RUN_ID))
            is_needed = run and run.run_uid == read_mark(found, RUN_UID) and not run.finished
            return not is_needed or at(found, "status.phase") == "Succeeded"
        # An operator may copy our marks to the objects that it makes. Those have an owner, and
        # Kubernetes deletes them with it.
        if (
            found["metadata"].get("ownerReferences")
            or read_mark(found, STAYS)
            or not (key := read_mark(found, ATTEMPT))
        ):
            return False
        claim = await self._claims.get(key)
        is_claimed = claim and claim.state in ("held", "parked")
        if is_claimed and not (claim and claim.stop):
            return False
        run_id = read_mark(found, RUN_ID)
        run = await self._index.get(run_id) if run_id else None
        if run and run.run_uid != read_mark(found, RUN_UID):
            run = None  # The run was deleted, and another run has its id.
        # After a forced cancel and a delete, no message brings an executor to the attempt.
        if is_claimed and run:
            return False
        lifetime = self._cluster.config.current.kind_of(found).lifetime
        if lifetime == "attempt":
            return True
        if lifetime == "run":
            return run is None or run.finished
        # Data is kept for a resume until its run succeeds, and for ever if the user named it.
        return has_generated_name(found) and (run is None or run.state == "succeeded")

"""Checks that there is room for a new run, before its submission is accepted.

New runs are refused while some space is still free, so that the runs under way can finish. If no
executor answers in time, its disk is taken to have room.
"""

import asyncio
import math
import time
from collections import defaultdict
from typing import Final

from refloat.bus.connection import Bus
from refloat.bus.discovery import Replica, any_replica
from refloat.bus.stream_sizes import storage_use
from refloat.bus.streams import own_streams
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.plan.model import BackendName

_RECHECK_AFTER: Final = 2
"""For how many seconds a good answer is reused, so that a burst of submissions asks once."""


class StorageCheck:
    def __init__(self, bus: Bus, storage: int | None) -> None:
        self._bus, self._storage = bus, storage
        self._had_room: dict[BackendName, float] = {}
        self._asking: dict[BackendName, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check_store(self, backend: BackendName) -> None:
        """Raises Refused if an executor could neither add files to the store nor remove them."""
        self._check_store(await any_replica(self._bus, f"executor.{backend}", timeout=0.25))

    def _check_store(self, executor: Replica | None) -> None:
        if executor and executor.unwritable:
            raise Refused(
                "store", f"{executor.unwritable}. Make it writable, or set REFLOAT_STORE."
            )

    async def shortage(self, backend: BackendName) -> str | None:
        """Say what is too full, or return None. Raises Refused if the store cannot be written."""
        async with self._asking[backend]:  # The rest of a burst waits for the first one's answer.
            return await self._shortage(backend)

    async def _shortage(self, backend: BackendName) -> str | None:
        if time.monotonic() - self._had_room.get(backend, -math.inf) < _RECHECK_AFTER:
            return None
        what, used, most = await storage_use(self._bus, self._storage, await own_streams(self._bus))
        if most and used >= limits.STORAGE_SHARE * most:
            return f"{what} has used {used // limits.MIB} of its {most // limits.MIB} MiB"
        executor = await any_replica(self._bus, f"executor.{backend}", timeout=0.25)
        self._check_store(executor)
        if executor and executor.full:
            return executor.full
        self._had_room[backend] = time.monotonic()
        return None

"""Whether there is room for a new run. The last of a disk is kept for those that are under way."""

import math
import time
from typing import Final

from refloat.bus.connection import Bus
from refloat.bus.discovery import Replica, any_replica
from refloat.bus.streams import storage_use
from refloat.common import limits
from refloat.common.errors import Refused
from refloat.plan.model import Backend

_TRUSTED_FOR: Final = 2


class StorageCheck:
    def __init__(self, bus: Bus, storage: int | None) -> None:
        self._bus, self._storage = bus, storage
        self._had_room: dict[Backend, float] = {}

    async def check_store(self, backend: Backend) -> None:
        """Raises Refused if an executor could neither add files to the store nor remove them."""
        self._check_store(await any_replica(self._bus, f"executor.{backend}", timeout=0.25))

    def _check_store(self, executor: Replica | None) -> None:
        if executor and executor.unwritable:
            raise Refused(
                "store", f"{executor.unwritable}. Make it writable, or set REFLOAT_STORE."
            )

    async def shortage(self, backend: Backend) -> str | None:
        if time.monotonic() - self._had_room.get(backend, -math.inf) < _TRUSTED_FOR:
            return None
        used, most = await storage_use(self._bus, self._storage)
        if most and used >= limits.STORAGE_SHARE * most:
            return f"the NATS server has used {used // limits.MIB} of its {most // limits.MIB} MiB"
        executor = await any_replica(self._bus, f"executor.{backend}", timeout=0.25)
        self._check_store(executor)
        if executor and executor.full:
            return executor.full
        self._had_room[backend] = time.monotonic()
        return None

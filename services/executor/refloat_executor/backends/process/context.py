"""Runs an attempt in a fresh folder and a process group of its own."""

import asyncio
import os

from refloat.common.credentials import credentials_in
from refloat.config.settings import Settings
from refloat_executor.attempts.context import ExecutorContext
from refloat_executor.backends.process.dependencies.digests import Dependencies
from refloat_executor.backends.process.groups import Groups
from refloat_executor.backends.process.lease import Lease
from refloat_executor.backends.process.sandbox.bubblewrap import Bubblewrap, find_bubblewrap


class ProcessContext:
    def __init__(self, settings: Settings) -> None:
        # Whoever can reach the bus can run code, so a task does not get the means.
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name
            and not name.upper().startswith(
                ("REFLOAT_NATS_", "REFLOAT_HTTP_", "REFLOAT_HEALTH_", "NATS_")
            )
            and not (settings.nats_url and settings.nats_url in value)
        }
        self.credentials = credentials_in(self.env)
        self.groups = Groups(self.env)
        self.lease: Lease | None = None
        self._bubblewrap: asyncio.Task[Bubblewrap] | None = None

    async def open(self, executor: ExecutorContext) -> None:
        self.dependencies = Dependencies(executor, self.env)
        for name in ("attempts", "environments", "shared"):
            (folder := executor.settings.home / name).mkdir(0o700, parents=True, exist_ok=True)
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
        self.groups.open()
        # In embedded mode whoever takes an attempt over can kill its processes, and does.
        if not executor.embedded and self.lease is None:
            self.lease = Lease(executor, self.groups)
            await self.lease.open()

    async def bubblewrap(self) -> Bubblewrap:
        """It is tried once, when it is first needed."""
        if self._bubblewrap is None:
            finding = asyncio.to_thread(find_bubblewrap, self.env.get("PATH"))
            self._bubblewrap = asyncio.create_task(finding)
        return await asyncio.shield(self._bubblewrap)

    async def close(self) -> None:
        if self.lease:
            await self.lease.stop_renewing()
        await self.groups.close()
        if self.lease:
            await self.lease.release()

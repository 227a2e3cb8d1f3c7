"""What all the process attempts of one executor share."""

import asyncio
import os
from pathlib import Path
from typing import Final

from refloat.common.credentials import credentials_in
from refloat.config.settings import Settings
from refloat_executor.attempts.context import ExecutorContext
from refloat_executor.backends.process.dependencies.digests import Dependencies
from refloat_executor.backends.process.forks import ForkServers
from refloat_executor.backends.process.groups import Groups
from refloat_executor.backends.process.lease import Lease
from refloat_executor.backends.process.sandbox.bubblewrap import Bubblewrap, find_bubblewrap

_WITHHELD: Final = (
    "REFLOAT_NATS_", "REFLOAT_HTTP_", "REFLOAT_HEALTH_", "REFLOAT_OIDC_", "REFLOAT_TOKEN", "NATS_",
)  # fmt: skip


class ProcessContext:
    """The variables that tasks inherit, the spawner, the lease and the test of bubblewrap."""

    def __init__(self, settings: Settings) -> None:
        # Whoever can reach the bus or the gateway can run code, so tasks do not inherit the
        # variables that give access to either.
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name
            and not name.upper().startswith(_WITHHELD)
            and not (settings.nats_url and settings.nats_url in value)
        }
        self.credentials = credentials_in(self.env)
        """The credentials among the inherited variables, by name. Every attempt masks them."""
        self.groups = Groups(self.env)
        self.fork_servers = ForkServers(self.groups)
        self.running: set[Path] = set()
        """The folders of the attempts whose disk is being guarded."""
        self.lease: Lease | None = None
        self._bubblewrap: asyncio.Task[Bubblewrap] | None = None

    async def open(self, executor: ExecutorContext) -> None:
        """Create the private folders, start the spawner and take the lease."""
        self.dependencies = Dependencies(executor, self.env)
        for name in ("attempts", "environments", "shared"):
            (folder := executor.settings.home / name).mkdir(0o700, parents=True, exist_ok=True)
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
        self.groups.open()
        # Embedded mode needs no lease. An executor that takes over an attempt is on the same
        # machine there, and kills the attempt's processes itself.
        if not executor.embedded and self.lease is None:
            self.lease = Lease(executor, self.groups)
            await self.lease.open()

    async def bubblewrap(self) -> Bubblewrap:
        """Whether and how this machine can make a sandbox. It is tested once, on first use."""
        if self._bubblewrap is None:
            finding = asyncio.to_thread(find_bubblewrap, self.env.get("PATH"))
            self._bubblewrap = asyncio.create_task(finding)
        return await asyncio.shield(self._bubblewrap)

    async def close(self) -> None:
        """Kill all processes, and only then release the lease."""
        if self.lease:
            await self.lease.stop_renewing()
        self.fork_servers.close()
        await self.groups.close()
        if self.lease:
            await self.lease.release()

"""The process back end's implementation of the `Backend` protocol in attempts/backend.py."""

import os
from pathlib import Path

from refloat.bus.discovery import Finding
from refloat.common.model import Json
from refloat.config.settings import Settings
from refloat.plan.model import Secret
from refloat.protocol.events import Dependency, Leftover
from refloat.protocol.internal import Compilation
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.backends.process import isolation
from refloat_executor.backends.process.context import ProcessContext
from refloat_executor.backends.process.execution import ProcessExecution
from refloat_executor.backends.process.secrets import read_secret


class ProcessBackend:
    default_slots = max(4, os.cpu_count() or 0)
    outlives_executor = False
    namespace = ""

    def __init__(self, settings: Settings) -> None:
        self._shared, self._home = ProcessContext(settings), settings.home

    async def open(self, executor: ExecutorContext) -> None:
        await self._shared.open(executor)

    async def close(self) -> None:
        await self._shared.close()

    async def remove_folder(self, folder: Path) -> None:
        self._shared.groups.send("remove", str(folder))

    def execution(self, attempt: AttemptContext) -> ProcessExecution:
        return ProcessExecution(attempt, self._shared)

    async def dry_run(self, compilation: Compilation) -> None:
        """Do nothing: the compiler has already found all that this back end would refuse."""

    async def digest_of(self, dependency: Dependency, lookup_scope: str) -> str | None:
        return await self._shared.dependencies.digest_of(dependency, lookup_scope)

    async def read_secret(self, namespace: str, name: str, key: str) -> str:
        folder = f"{namespace}/{name}" if namespace else name
        return read_secret(self._home, folder, Secret(name=folder, key=key)) or ""

    async def look_up(self, question: list[str]) -> Json:
        """Return None: the compiler asks only the Kubernetes back end."""

    async def diagnose(self) -> list[Finding]:
        return [isolation.sandbox_finding(await self._shared.bubblewrap())]

    async def remove_leftover(self, leftover: Leftover) -> None:
        """Do nothing: a process has no leftovers."""

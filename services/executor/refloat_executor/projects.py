"""Gives each project an executor's context and a back end of its own.

A project's context has its part of the store, its namespace, and its view of the operator's file.
So the code that runs attempts needs to know nothing of projects in order to keep them apart.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace

from refloat.bus.discovery import Finding
from refloat.common.errors import Refused
from refloat.common.teams import DEFAULT_PROJECT
from refloat.config.settings import Settings
from refloat.protocol.projects import store_of
from refloat_executor.attempts.backend import Backend
from refloat_executor.attempts.context import ExecutorContext
from refloat_executor.storage.store import open_store


class Projects:
    """It starts from the default project's context and back end, which its caller opens."""

    def __init__(self, context: ExecutorContext, backend: Backend) -> None:
        self._context, self._backend = context, backend
        self._contexts: dict[tuple[str, str], ExecutorContext] = {}
        self._backends: dict[tuple[str, str], Backend] = {}
        """Both go by project and namespace, because the operator may change a project's."""
        self._opening = asyncio.Lock()

    def context(self, project: str) -> ExecutorContext:
        """A project that the operator has removed still has files to read and to delete."""
        if project == DEFAULT_PROJECT:
            return self._context
        whole, key = self._context, self._key(project)
        if key not in self._contexts:
            store = store_of(whole.store.url, project)
            self._contexts[key] = replace(
                whole,
                project=project,
                settings=whole.settings.model_copy(update={"store": store, "namespace": key[1]}),
                store=open_store(store, whole.settings.home),
                config=whole.config.of(project),
            )
        return self._contexts[key]

    async def backend(self, project: str) -> Backend:
        """Raises Refused if it cannot be opened."""
        # Only one project may run processes, so those need no back end but the first.
        if project == DEFAULT_PROJECT or self._context.settings.backend == "process":
            return self._backend
        async with self._opening:
            context, key = self.context(project), self._key(project)
            if key not in self._backends:
                await (backend := create_backend(context.settings)).open(context)
                self._backends[key] = backend
            return self._backends[key]

    def check(self, project: str) -> None:
        """Raise Refused unless this executor may start anything for the project."""
        self._context.config.current.check_project(project, self._context.settings.backend)
        if self.has_default_namespace(project):
            shared = self._backend.namespace
            fix = f"Give projects.{project} another, or the executors another REFLOAT_NAMESPACE."
            raise Refused("forbidden", f"the default project has the namespace {shared} too. {fix}")

    def has_default_namespace(self, project: str) -> bool:
        """Whether another project has the default one's namespace, and so its Secrets."""
        return project != DEFAULT_PROJECT and self._key(project)[1] == self._backend.namespace

    async def open_all(self) -> None:
        """An open back end also removes what earlier executors have left in its namespace."""
        for project in self._context.config.current.projects:
            with suppress(Refused):  # It is tried again, and reported, when the project needs it.
                await self.backend(project)

    async def diagnose(self) -> list[Finding]:
        """Test each project's namespace, for `refloat doctor`."""
        findings = await self._backend.diagnose()
        for project in self._context.config.current.projects:
            try:
                if (backend := await self.backend(project)) is not self._backend:
                    self.check(project)
                    findings += await backend.diagnose()
            except Refused as error:
                findings.append(Finding(part="cluster", ok=False, message=error.message))
        return findings

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._backends.values()))

    def _key(self, project: str) -> tuple[str, str]:
        found = self._context.config.current.projects.get(project)
        return project, (found and found.namespace) or project


def create_backend(settings: Settings) -> Backend:
    """Import only the back end that is used, because the Kubernetes client is slow to import."""
    match settings.backend:
        case "kubernetes":
            from refloat_executor.backends.kubernetes.backend import KubernetesBackend

            return KubernetesBackend(settings)
        case "process":
            from refloat_executor.backends.process.backend import ProcessBackend

            return ProcessBackend(settings)

"""The executor's entry point to the Kubernetes back end.

`KubernetesBackend` implements `Backend`. It holds what all attempts share, such as the connection
to the cluster, and hands each call to the module that does the work. The functions after it serve
`refloat check --cluster` where no executor is running.
"""

import asyncio
from functools import partial
from pathlib import Path

from refloat.bus.claims import Claims
from refloat.bus.connection import retry_bus_call
from refloat.bus.discovery import Finding
from refloat.bus.run_index import RunIndex
from refloat.common import aio
from refloat.common.errors import Unreachable
from refloat.common.model import Json
from refloat.common.supervision import supervise
from refloat.config.operator_file import OperatorFile
from refloat.config.settings import Settings
from refloat.plan.model import Resource
from refloat.protocol.events import Dependency, Leftover
from refloat.protocol.internal import Compilation
from refloat_executor.attempts.backend import Execution
from refloat_executor.attempts.context import AttemptContext, ExecutorContext
from refloat_executor.backends.kubernetes.client.api import Api, ApiError
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.cluster_queries import look_up, read_secret
from refloat_executor.backends.kubernetes.dependencies.digests import DigestResolver
from refloat_executor.backends.kubernetes.dry_run import dry_run
from refloat_executor.backends.kubernetes.permissions import check_permissions
from refloat_executor.backends.kubernetes.pods import removal
from refloat_executor.backends.kubernetes.resources.delete import DeleteExecution
from refloat_executor.backends.kubernetes.resources.execution import ResourceExecution
from refloat_executor.backends.kubernetes.sweeper import Sweeper
from refloat_executor.backends.kubernetes.tasks.entrypoints import Entrypoints
from refloat_executor.backends.kubernetes.tasks.execution import TaskExecution
from refloat_executor.backends.kubernetes.workers.execution import WarmExecution
from refloat_executor.backends.kubernetes.workers.pool import Pool
from refloat_executor.backends.kubernetes.workloads.execution import WorkloadExecution
from refloat_executor.storage import disk


class KubernetesBackend:
    default_slots = 256
    outlives_executor = True
    namespace = ""
    """It is known once `open` has run."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def open(self, executor: ExecutorContext) -> None:
        installation = await retry_bus_call(Claims(executor.bus).installation)
        self._cluster = await _connect(self._settings, executor.config, installation)
        self.namespace = self._cluster.api.namespace
        self._resolver = DigestResolver(self._cluster, executor.keyed_hash)
        self._entrypoints = Entrypoints(self._cluster)
        self._workers = Pool(self._cluster)
        executor.on_shortage.append(self._workers.end_idle)
        ending = partial(self._workers.end_those_of_ended_runs, RunIndex(executor.bus))
        self._ending = supervise("the ending of idle workers", ending)
        self._sweeping = supervise("the sweeper", Sweeper(self._cluster, executor.bus).run)

    async def close(self) -> None:
        await aio.cancel_and_wait(self._sweeping, self._ending)
        await self._workers.close()
        await self._resolver.close()
        await self._cluster.close()

    def execution(self, attempt: AttemptContext) -> Execution:
        if isinstance(body := attempt.request.body, Resource):
            if body.action == "delete":
                return DeleteExecution(self._cluster, attempt)
            return ResourceExecution(self._cluster, attempt)
        if body.workload:
            return WorkloadExecution(self._cluster, attempt)
        alone = TaskExecution(self._cluster, attempt, self._entrypoints)
        if attempt.request.reuse:
            return WarmExecution(self._cluster, attempt, self._workers, alone)
        return alone

    async def remove_folder(self, folder: Path) -> None:
        await asyncio.to_thread(disk.discard, folder)

    async def dry_run(self, compilation: Compilation) -> None:
        await dry_run(self._cluster, self._settings, compilation)

    async def digest_of(self, dependency: Dependency, lookup_scope: str) -> str | None:
        return await self._resolver.digest_of(dependency, lookup_scope)

    async def read_secret(self, namespace: str, name: str, key: str) -> str:
        return await read_secret(self._cluster, namespace, name, key)

    async def look_up(self, question: list[str]) -> Json:
        return await look_up(self._cluster, question)

    async def diagnose(self) -> list[Finding]:
        return [await check_permissions(self._cluster)]

    async def remove_leftover(self, leftover: Leftover) -> None:
        await removal.remove(self._cluster, leftover.path, leftover.uid)


async def dry_run_without_bus(settings: Settings, compilation: Compilation) -> None:
    """Do a dry run with this machine's own credentials, without a bus or an executor."""
    cluster = await _connect(settings, OperatorFile(settings), "none")
    try:
        await dry_run(cluster, settings, compilation)
    finally:
        await cluster.close()


async def look_up_without_bus(settings: Settings, question: list[str]) -> Json:
    """Answer the compiler's question with this machine's own credentials."""
    cluster = await _connect(settings, OperatorFile(settings), "none")
    try:
        return await look_up(cluster, question)
    except ApiError as error:
        raise Unreachable(error.message) from None
    finally:
        await cluster.close()


async def _connect(settings: Settings, config: OperatorFile, installation: str) -> Cluster:
    api = Api()
    await api.open(settings.namespace)
    return Cluster(api, config, installation)

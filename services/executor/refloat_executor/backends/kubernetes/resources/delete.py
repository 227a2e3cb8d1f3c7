"""Runs a resource whose action is `delete`, such as KFP's DeletePVC.

The attempt succeeds once the API server has accepted the delete. It fails if there is no such
object.
"""

from refloat.common.model import Json, utc_now
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster, join_path
from refloat_executor.backends.kubernetes.dependencies.digests import cluster_dependency
from refloat_executor.backends.kubernetes.resources.manifest import resource_manifest
from refloat_executor.failures import Failed, facts


class DeleteExecution:
    """The `Execution` of a resource that deletes an object."""

    def __init__(self, cluster: Cluster, attempt: AttemptContext) -> None:
        self._cluster, self._attempt = cluster, attempt

    async def run(self) -> dict[str, Json]:
        return await self._delete(must_exist=True)

    async def adopt(self) -> dict[str, Json]:
        """Delete again. The object may be gone already, if the first executor got that far."""
        return await self._delete(must_exist=False)

    async def remove(self) -> None:
        """A delete leaves nothing to remove."""

    async def measure(self, *, final: bool) -> None:
        """A delete has no metrics."""

    async def close(self) -> None:
        """A delete starts no watch."""

    async def _delete(self, *, must_exist: bool) -> dict[str, Json]:
        cluster, attempt = self._cluster, self._attempt
        attempt.validate(cluster.validator, on_cluster=True)
        manifest, kind = resource_manifest(attempt.request, cluster.config.current)
        name = manifest["metadata"]["name"]
        try:
            path = join_path(await cluster.collection(manifest), name)
            if must_exist and await retry_api_call(lambda: cluster.get(path)) is None:
                raise Failed(facts("run", "NothingToDelete", f"there is no {kind.name} {name}"))
            await cluster.delete(path)
            attempt.dependencies.append(await cluster_dependency(cluster, manifest))
        except ApiError as error:
            raise cluster.as_blocked(attempt, error, launched=False) from None
        await attempt.report_started(utc_now())
        return {}

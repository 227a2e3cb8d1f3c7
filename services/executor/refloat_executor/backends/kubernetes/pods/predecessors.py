"""Keeps an attempt from starting while a pod of an earlier attempt may still be running.

`removal` waits only a limited time for a pod to end, so a pod on a cluster node that does not
answer can outlast its attempt. The next attempt finds such a pod by the label `NODE_DIGEST`, and is
parked until Kubernetes says that the pod has ended.
"""

from contextlib import suppress

from refloat.common.model import Json
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.client.lists import list_all
from refloat_executor.backends.kubernetes.labels import NODE_DIGEST
from refloat_executor.backends.kubernetes.pods.status import may_run
from refloat_executor.failures import Blocked, facts


async def wait_for_predecessors(cluster: Cluster, attempt: AttemptContext, manifest: Json) -> None:
    """Raise Blocked if a pod of an earlier attempt of this node may still be running."""
    if attempt.request.attempt == 1 or attempt.launched:
        return
    selector = [("labelSelector", f"{NODE_DIGEST}={attempt.names.suffix}")]
    try:
        pods, _ = await list_all(cluster.api, cluster.core_collection("pods", manifest), selector)
    except ApiError as error:
        raise cluster.as_blocked(attempt, error, launched=False) from None
    for pod in filter(may_run, pods):
        message = (
            f"the pod {pod['metadata']['name']} of an earlier attempt may still be running: "
            f"the node {pod['spec']['nodeName']} has not said that it has ended"
        )
        raise Blocked(facts("create", "EarlierAttemptRunning", message))


async def mark_as_predecessor(
    cluster: Cluster, attempt: AttemptContext, path: str, uid: str
) -> None:
    """Label a resource's pod so that later attempts find it. A task's pod always has the label."""
    patch = {"metadata": {"uid": uid, "labels": {NODE_DIGEST: attempt.names.suffix}}}
    # The pod is gone, or the executor may not patch pods, which `refloat doctor` reports.
    with suppress(ApiError):
        await retry_api_call(lambda: cluster.api.call("PATCH", path, (), patch))

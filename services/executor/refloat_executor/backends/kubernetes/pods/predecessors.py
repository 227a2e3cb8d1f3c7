"""Keeps an attempt from starting while a pod of an earlier one may still be running."""

from contextlib import suppress

from refloat.common.model import Json
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.labels import NODE_DIGEST
from refloat_executor.backends.kubernetes.pods.status import may_run
from refloat_executor.failures import Blocked, facts


async def wait_for_predecessors(cluster: Cluster, attempt: AttemptContext, manifest: Json) -> None:
    """Raises Blocked if there is such a pod."""
    if attempt.request.attempt == 1 or attempt.launched:
        return
    selector = [("labelSelector", f"{NODE_DIGEST}={attempt.names.suffix}")]
    try:
        listing = await cluster.api.call("GET", cluster.core_collection("pods", manifest), selector)
    except ApiError as error:
        raise cluster.as_blocked(attempt, error, launched=False) from None
    for pod in filter(may_run, listing["items"]):
        message = (
            f"the pod {pod['metadata']['name']} of an earlier attempt may still be running: "
            f"the node {pod['spec']['nodeName']} has not said that it has ended"
        )
        raise Blocked(facts("create", "EarlierAttemptRunning", message))


async def mark_as_predecessor(
    cluster: Cluster, attempt: AttemptContext, path: str, uid: str
) -> None:
    """For a pod that an operator made. A task's pod has the label from the start."""
    patch = {"metadata": {"uid": uid, "labels": {NODE_DIGEST: attempt.names.suffix}}}
    with suppress(ApiError):  # It is gone, or the executor lacks a right that `doctor` names.
        await retry_api_call(lambda: cluster.api.call("PATCH", path, (), patch))

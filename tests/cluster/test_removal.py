"""How an attempt's objects go, and what the next attempt waits for."""

import asyncio

import pytest

from refloat_executor.backends.kubernetes.pods import removal
from tests.support import crds
from tests.support.kubernetes import job, manifest, owned_by
from tests.support.pipelines import verdicts
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.cluster

EXITS_0_ON_SIGTERM = "trap 'exit 0' TERM; echo holding; sleep 600 & wait"
FINALIZER = "example.com/clean-up"
CONDITION = {"status": "True", "reason": "Why", "lastTransitionTime": "2030-01-01T00:00:00Z"}


@pytest.mark.own_pod
async def test_a_replacement_waits_until_a_silent_node_confirms_the_end(
    refloat, cluster, monkeypatch
):
    monkeypatch.setattr(removal, "NODE_ANSWER_TIMEOUT", 0)
    # No kubelet answers for this node, so the test writes what one would.
    on_silent_node = job("true")
    on_silent_node["spec"]["template"]["spec"]["nodeName"] = cluster.namespace
    task = {"image": "python:3.11", "command": ["true"], "pod": {"nodeName": cluster.namespace}}
    tasks = {"task": task, "job": {"resource": on_silent_node}}
    run_id = await refloat.submit({"defaults": {"retry": {"system_limit": 0}}, "tasks": tasks})
    first = [pod["metadata"]["name"] for pod in await cluster.wait_for_count(2, "pods")]
    await refloat.client.cancel(run_id)
    assert (await refloat.wait(run_id)).state == "cancelled"

    await refloat.client.retry(run_id)
    for node in ("task", "job"):
        await refloat.until(run_id, "FailureJudged", node_id=node, rule="earlier-attempt-running")
    assert [each["metadata"]["name"] for each in cluster.get("jobs,pods")] == first
    for name in first:
        await cluster.set_status("pod", name, {"phase": "Failed"})
    for pod in await cluster.wait_for_count(4, "pods"):
        await cluster.set_status("pod", pod["metadata"]["name"], {"phase": "Failed"})
    assert [len(node.attempts) for node in (await refloat.wait(run_id)).nodes] == [2, 2]
    await cluster.do("delete", "pods", "--all", "--force")


@pytest.mark.own_pod
async def test_a_finalizer_is_left_on_and_holds_nothing_up(refloat, cluster):
    refloat.configure(finalizer_grace=1)
    held = {"metadata": {"finalizers": [FINALIZER]}}
    retry = {"limit": 1, "backoff": 0}
    task = {
        "image": "python:3.11",
        "script": EXITS_0_ON_SIGTERM,
        "timeout": 1,
        "pod": held,
        "retry": retry,
    }
    run = await refloat.run(
        {"tasks": {"task": task, "job": {"resource": job("exit 1") | held, "retry": retry}}}
    )
    assert [verdicts(node) for node in run.nodes] == [
        [("user", "timeout")] * 2,
        [("user", "exit-code")] * 2,
    ]
    for left in await cluster.wait_for_count(4, "jobs,pods"):
        assert FINALIZER in left["metadata"]["finalizers"]
        await cluster.remove_finalizers(left["kind"], left["metadata"]["name"])


async def test_a_shutdown_does_not_wait_for_the_pod_of_a_task_that_has_ended(
    start, runner, cluster, monkeypatch
):
    """The finalizer stands for a slow kubelet, and no time limit would end the wait for it."""
    monkeypatch.setattr("refloat_executor.service._SHUTDOWN_TIMEOUT", None)
    runner.configure(finalizer_grace="1d")
    await start()
    task = {
        "image": "python:3.11",
        "script": "true",
        "pod": {"metadata": {"finalizers": [FINALIZER]}},
    }
    assert (await runner.run({"tasks": {"t": task}})).state == "succeeded"
    async with asyncio.timeout(TIMEOUT):
        await start.stop()
    [left] = await cluster.pods()
    assert left["metadata"]["deletionTimestamp"]
    await cluster.remove_finalizers("pod", left["metadata"]["name"])


async def test_a_training_job_is_judged_by_its_pods_and_ends_before_its_replacement(
    refloat, cluster
):
    """The test is the operator, which takes any exit with 0 for a success."""
    template = job(EXITS_0_ON_SIGTERM, container={"name": "pytorch"})["spec"]["template"]
    spec = {"pytorchReplicaSpecs": {"Master": {"template": template}}}
    version = await crds.install(cluster, "PyTorchJob")
    resource = manifest(version, "PyTorchJob", "fit", spec=spec)
    run_id = await refloat.submit({"tasks": {"t": {"resource": resource}}})
    found = await cluster.only("pytorchjobs")
    for name in ("master", "worker"):
        pod = manifest("v1", "Pod", name, spec=template["spec"] | {"restartPolicy": "Never"})
        pod["metadata"]["labels"] = {"training.kubeflow.org/job-name": "fit"}
        await cluster.apply(owned_by(found, pod))
        await refloat.printed(run_id, "t", f"[{name}/pytorch] holding")
    await cluster.evict("master")
    await cluster.wait_for_count(1, "pods")
    await cluster.set_status(
        "pytorchjob", "fit", {"conditions": [CONDITION | {"type": "Succeeded"}]}
    )
    judged = await refloat.until(run_id, "FailureJudged", verdict="system")
    assert (judged.rule, await cluster.pods()) == ("disrupted", [])
    await refloat.client.cancel(run_id)
    await refloat.wait(run_id)


async def test_a_resource_is_not_given_a_path_that_its_pods_cannot_read(refloat):
    make = {
        "image": "python:3.11",
        "script": 'echo > "$REFLOAT_OUTPUTS/m"',
        "outputs": {"m": "path"},
    }

    def reading(expression):
        read = job("true", container={"args": [f"${{{{ {expression} }}}}"]})
        return {"tasks": {"make": make, "read": {"resource": read}}}

    [problem] = (await refloat.run(reading("tasks.make.outputs.m"))).problems
    assert (problem.path, "bucket" in problem.fix) == ("tasks.read.resource", True)
    run = await refloat.run(reading("true ? tasks.make.outputs.m : tasks.make.outputs.m"))
    assert verdicts(run.node("read")) == [("fatal", "invalid-spec")]

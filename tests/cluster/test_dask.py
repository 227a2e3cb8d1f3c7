"""DaskJobs under Dask's real operator."""

import asyncio
import os
import re
import signal
from pathlib import Path

import pytest
import yaml

from tests.support import crds
from tests.support.kubernetes import manifest, owned_by
from tests.support.pipelines import verdicts
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster

CONNECT = "import os, time; from distributed import Client; c = Client(timeout=600)\n"
HOLD = """
c.wait_for_workers(1); print('holding', flush=True)
while not os.path.exists('/tmp/gate'): time.sleep(0.1)
"""
ANSWER = "print('answer', c.submit(sum, [40, 2]).result())"


@pytest.fixture(autouse=True)
async def operator(cluster):
    folder = os.environ.get("REFLOAT_TEST_DASK")
    assert folder, "needs Dask's operator: use scripts/test --cluster, or set REFLOAT_TEST_DASK"
    for path in Path(folder).glob("lib/*/site-packages/dask_kubernetes/**/crds/*.yaml"):
        await crds.establish(cluster, yaml.load(path.read_text(), yaml.CSafeLoader))
    module = "dask_kubernetes.operator.controller"
    cluster.on_node(
        f"{folder}/bin/kopf", "run", "-m", module, "-n", cluster.namespace, "--standalone"
    )


def pod_spec(name, *command, **container):
    container |= {"name": name, "image": "dask:lab", "command": [*command]}
    return {"containers": [container], "terminationGracePeriodSeconds": 1}


def dask_job(code, workers=1, runner=None, **container):
    ports = [{"name": "tcp-comm", "port": 8786}, {"name": "http-dashboard", "port": 8787}]
    # Users copy this selector from Dask's examples, and Refloat points it at each attempt's name.
    selector = {"dask.org/cluster-name": "example", "dask.org/component": "scheduler"}
    cluster = {
        "scheduler": {
            "spec": pod_spec("scheduler", "dask", "scheduler", "--no-dashboard"),
            "service": {"ports": ports, "selector": selector},
        },
        "worker": {
            "replicas": workers,
            "spec": pod_spec(
                "worker", "dask", "worker", "--nthreads", "1", "--no-nanny", "--no-dashboard"
            ),
        },
    }
    job = {"spec": pod_spec("job", "python", "-c", code, **container) | (runner or {})}
    spec = {"job": job, "cluster": {"spec": cluster}}
    return {"apiVersion": "kubernetes.dask.org/v1", "kind": "DaskJob", "spec": spec}


async def pod_named(cluster, pattern):
    async def find():
        found = (
            each for each in await cluster.pods() if re.search(pattern, each["metadata"]["name"])
        )
        return next((e for e in found if "deletionTimestamp" not in e["metadata"]), None)

    return await eventually(find)


async def test_it_outlives_a_worker_and_its_executor_and_leaves_a_bystander(
    start, runner, cluster, cli, nats
):
    await start("compiler", "scheduler", "retry")
    executor = cli.start("serve", "executor", REFLOAT_NATS_URL=nats.url)
    run_id = await runner.submit({"tasks": {"t": {"resource": dask_job(CONNECT + HOLD + ANSWER)}}})
    await runner.printed(run_id, "t", "holding")
    worker = await pod_named(cluster, "-worker-")
    # Without this label, the worker's ReplicaSet does not take the bystander for one of its own.
    labels = {k: v for k, v in worker["metadata"]["labels"].items() if k != "pod-template-hash"}
    spec = pod_spec("worker", "sh", "-c", "echo theirs; sleep 600")
    bystander = manifest("v1", "Pod", "bystander", spec=spec)
    bystander["metadata"]["labels"] = labels
    stranger = await cluster.create(manifest("v1", "ConfigMap", "stranger"))
    await cluster.apply(owned_by(stranger, bystander))
    await cluster.evict(worker["metadata"]["name"])
    await cluster.do("wait", "--for=condition=Ready", "--timeout=5m", "pod/bystander")
    await asyncio.to_thread(executor.signal(signal.SIGKILL).process.wait)
    await start("executor")
    own = await pod_named(cluster, "-runner")
    await cluster.do("exec", own["metadata"]["name"], "--", "touch", "/tmp/gate")
    run = await runner.wait(run_id)
    assert verdicts(run.node("t")) == [None]
    log = await runner.log(run, "t")
    assert ("-runner/job] answer 42" in log, "theirs" in log) == (True, False)
    [left] = await cluster.wait_for_count(1, "pods,daskjobs,daskclusters,deployments")
    assert (left["metadata"]["name"], left["metadata"].get("deletionTimestamp")) == (
        "bystander",
        None,
    )


async def test_its_failures_get_their_verdicts(refloat, cluster):
    """The operator would restart the first two for ever, and would never notice the others."""
    small = {"resources": {"limits": {"memory": "40Mi"}}}
    sleeps = "import time; print('holding', flush=True); time.sleep(600)"
    late = "${{ tasks.rank.outputs.name }}"
    tasks = {
        "raises": {"resource": dask_job("raise KeyError('no column')", 0)},
        "grows": {
            "resource": dask_job("x = b'x' * 60_000_000", 0, **small),
            "retry": {"limit": 1, "backoff": 0, "memory": {"factor": 4, "max": "1Gi"}},
        },
        # The class is not known at submission, where it would be refused.
        "rank": {
            "image": "python:3.11",
            "script": "echo absent > $REFLOAT_OUTPUTS/name",
            "outputs": {"name": "str"},
        },
        "refused": {"resource": dask_job("", 0, {"priorityClassName": late}), "retry": 9},
        "deleted": {"resource": dask_job(sleeps, 0)},
    }
    run_id = await refloat.submit({"tasks": tasks})
    await refloat.printed(run_id, "deleted", "holding")
    name = (await pod_named(cluster, "^deleted.*-runner"))["metadata"]["name"]
    await cluster.do("delete", "pod", name, "--force")
    await refloat.until(run_id, "NodeStarted", node_id="deleted", attempt=2)
    for node in ("raises", "grows", "refused"):
        await refloat.until(run_id, "NodeFinished", node_id=node)
    await refloat.client.cancel(run_id)
    run = await refloat.wait(run_id)
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "raises": [("user", "exit-code")],
        "grows": [("user", "out-of-memory"), None],
        "rank": [None],
        "refused": [("fatal", "api-refused")],
        "deleted": [("system", "deleted"), None],
    }
    assert run.node("raises").attempts[0].failure.message.endswith("KeyError: 'no column'")
    assert run.node("refused").attempts[0].failure.message.startswith("spec.job.spec: ")
    assert run.node("grows").state == "succeeded"
    await cluster.wait_until_empty("pods,daskjobs,daskclusters,deployments")

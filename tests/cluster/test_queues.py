"""Jobs and pods that a queue holds. The test plays Kueue, with the statuses that it was seen to give."""

import json

import pytest

from tests.support import crds, recordings
from tests.support.kubernetes import job, manifest, owned_by
from tests.support.pipelines import verdicts
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster


def recorded_status(name, words):
    statuses = (
        c["object"].get("status")
        for c in recordings.load(name)
        if c["object"]["kind"] == "Workload"
    )
    return next(status for status in statuses if words in json.dumps(status))


async def queue(cluster, version, held, status):
    made = owned_by(held, manifest(version, "Workload", held["metadata"]["name"]))
    made["metadata"]["labels"] = {"kueue.x-k8s.io/job-uid": held["metadata"]["uid"]}
    await cluster.apply(made)
    await cluster.set_status("workload", held["metadata"]["name"], status)


async def test_a_queue_says_what_it_waits_for_and_a_preemption_costs_nothing(refloat, cluster):
    version = await crds.install(cluster, "Workload", "kueue.x-k8s.io")
    refloat.configure(grace={"queue-missing": 1, "queue-too-small": 1})
    script = "trap 'exit 0' TERM; echo begun; until [ -e /tmp/gate ]; do sleep 0.1; done"
    tasks = {
        "turn": {"resource": job(script, suspend=True) | {"metadata": {"name": "turn"}}},
        "large": {
            "resource": job("true", suspend=True) | {"metadata": {"name": "large"}},
            "retry": 9,
        },
        "gated": {
            "image": "python:3.11",
            "command": ["true"],
            "pod": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]},
        },
    }
    run_id = await refloat.submit({"tasks": tasks})
    await refloat.until(run_id, "RunStarted")
    large, turn = await cluster.wait_for_count(2, "jobs")
    [gated] = await cluster.wait_for_count(1, "pods")
    await queue(cluster, version, large, recorded_status("kueue-above-quota", "maximum capacity"))
    await queue(cluster, version, gated, recorded_status("kueue-no-such-queue", "doesn't exist"))
    await queue(cluster, version, turn, recorded_status("kueue-preempts-a-job", "unused quota"))

    async def reason():
        return (await refloat.client.get(run_id)).node("turn").reason or ""

    async def says(words):
        return words in await reason()

    await eventually(lambda: says("Job turn is suspended. Kueue says: couldn't assign flavors"))

    async def suspend(value):
        await cluster.do("patch", "job", "turn", "-p", json.dumps({"spec": {"suspend": value}}))

    async def has_begun(times):
        return (await refloat.log(run_id, "turn")).count("begun") == times

    await suspend(False)
    await refloat.printed(run_id, "turn", "begun")
    await suspend(True)  # The pod is deleted, and exits with 0.
    await eventually(lambda: says("is suspended"))
    await cluster.wait_until_empty()
    await suspend(False)
    await eventually(lambda: has_begun(2))
    await cluster.do(
        "exec", (await cluster.only("pods"))["metadata"]["name"], "--", "touch", "/tmp/gate"
    )
    run = await refloat.wait(run_id)
    assert {node.id: verdicts(node) for node in run.nodes} == {
        "turn": [None],
        "large": [("fatal", "queue-too-small")],
        "gated": [("fatal", "queue-missing")],
    }

"""Refloat reads and deletes only the pods that its resource owns. The test plays the operators."""

import asyncio

import pytest

from refloat.plan.manifests import at
from refloat.plan.resource_kinds import WORKLOADS
from tests.cluster.test_resources import OPERATED
from tests.support import crds
from tests.support.kubernetes import job, manifest, owned_by
from tests.support.pipelines import verdicts

pytestmark = pytest.mark.cluster

# A Pod is its own only pod, and test_dask.py has the same test under Dask's real operator.
KINDS = [kind for kind in WORKLOADS if kind.name not in ("Pod", "DaskJob")]


def saying(word):
    return f"trap exit TERM; echo {word}; sleep 600 & wait"


def pod(name, word, labels, owner):
    main = {"name": "main", "image": "python:3.11", "command": ["sh", "-c", saying(word)]}
    made = manifest("v1", "Pod", name, spec={"containers": [main]})
    made["metadata"]["labels"] = labels
    return owned_by(owner, made)


async def make_owner(cluster, name, owner=None):
    """Makes an object to stand between a resource and its pods, or to own someone else's."""
    made = manifest("v1", "ConfigMap", name)
    return await cluster.create(owned_by(owner, made) if owner else made)


async def test_a_bystander_with_the_same_labels_is_left_alone_for_every_kind(refloat, cluster):
    tasks = {"Job": {"resource": job(saying("mine"))}}
    for kind in (kind for kind in KINDS if not kind.is_job):
        version = await crds.install(cluster, kind.name, kind.group)
        spec = OPERATED.get(kind.name, [{}])[0]
        tasks[kind.name] = {"resource": {"apiVersion": version, "kind": kind.name, "spec": spec}}
    version = await crds.install(cluster, "Widget", "example.com")
    tasks["Widget"] = {"resource": {"apiVersion": version, "kind": "Widget"}, "success": "false"}
    refloat.configure(allow={"kinds": ["default", "Widget"]})
    run_id = await refloat.submit({"tasks": tasks})
    stranger = await make_owner(cluster, "stranger")

    async def operate(kind_name, rows):
        found = await cluster.only(kind_name)
        name = found["metadata"]["name"]
        if kind_name == "RayJob":
            await cluster.set_status("rayjob", name, {"rayClusterName": "shared"})
            found["status"] = {"rayClusterName": "shared"}
        labels = {label: at(found, field) for row in rows for label, field in row.items()}
        await cluster.apply(pod(f"{name}-theirs", "theirs", labels, stranger))
        await cluster.do("wait", "--for=condition=Ready", "--timeout=5m", f"pod/{name}-theirs")
        if kind_name != "Job":
            between = await make_owner(cluster, name, found)
            await cluster.apply(pod(f"{name}-mine", "mine", labels, between))
        await refloat.printed(run_id, kind_name, "mine")

    rows = {kind.name: kind.pods for kind in KINDS} | {"Widget": [{"widget": "metadata.name"}]}
    await asyncio.gather(*(operate(*each) for each in rows.items()))
    await refloat.client.cancel(run_id)
    await refloat.wait(run_id)
    for name in tasks:
        assert [line.split()[-1] for line in (await refloat.log(run_id, name)).splitlines()] == [
            "mine"
        ]
    left = [each["metadata"] for each in await cluster.pods()]
    assert [each["name"].rpartition("-")[2] for each in left] == ["theirs"] * len(tasks)
    assert not any("deletionTimestamp" in e or "refloat/step" in e["labels"] for e in left)


async def test_an_owner_that_may_not_be_read_is_named(
    start, runner, cluster, tmp_path, monkeypatch
):
    version = await crds.install(cluster, "RayJob")
    token = await cluster.account_token(
        {"apiGroups": [""], "resources": ["pods", "pods/log", "events"], "verbs": ["*"]},
        {"apiGroups": ["ray.io"], "resources": ["rayjobs"], "verbs": ["*"]},
    )
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig_via(tmp_path, token=token))
    await start()
    ray = {"apiVersion": version, "kind": "RayJob", "spec": OPERATED["RayJob"][0]}
    run_id = await runner.submit({"tasks": {"t": {"resource": ray}}})
    found = await cluster.only("rayjobs")
    name = found["metadata"]["name"]
    await cluster.set_status("rayjob", name, {"rayClusterName": "c"})
    between = await make_owner(cluster, "c", found)
    await cluster.apply(pod("head", "unseen", {"ray.io/cluster": "c"}, between))
    await runner.printed(run_id, "t", "the executor may not get a ConfigMap")
    await cluster.set_status("rayjob", name, {"jobDeploymentStatus": "Failed"})
    run = await runner.wait(run_id)
    assert verdicts(run.node("t")) == [("user", "resource-failed")]
    assert "Grant it `get` on that kind" in run.cause.message

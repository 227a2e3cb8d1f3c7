"""Which results of pods are used again, and what is kept of those that fail."""

import pytest

from tests.cluster.test_dependencies import BUSYBOX, PYTHON, mounted, secret
from tests.support.kubernetes import job, manifest

pytestmark = pytest.mark.cluster


def attempts(run):
    return {node.id: len(node.attempts) for node in run.nodes}


async def test_only_what_has_changed_runs_again(refloat, cluster):
    await cluster.apply(secret("same", k="first-same"), secret("rotated", k="first-rotated"))
    cached = {"command": ["sh", "-c", ":"], "cache": True}
    tasks = {
        "moved": {**cached, "image": cluster.tag(PYTHON)},
        "same": {**cached, "env": {"K": {"secret": "same", "key": "k"}}},
        "rotated": {**cached, "env": {"K": {"secret": "rotated", "key": "k"}}},
        "host": {**cached, "pod": mounted({"hostPath": {"path": "/tmp"}})},
        "job": {"resource": job("true"), "cache": True},
        "fails": {"command": ["sh", "-c", "exit 1"]},
    }
    source = {"defaults": {"image": "python:3.11"}, "tasks": tasks}

    async def cached_in_a_new_run():
        run = await refloat.run(source)
        return {node.id for node in run.nodes if node.cached_from}

    first = await refloat.run(source)
    assert await cached_in_a_new_run() == {"moved", "same", "rotated", "job"}
    cluster.tag(BUSYBOX)
    await cluster.apply(secret("rotated", k="second-rotated"))
    assert await cached_in_a_new_run() == {"same", "job"}
    await refloat.client.retry(first.run_id, cache=False)
    again = {
        name for name, count in attempts(await refloat.wait(first.run_id)).items() if count > 1
    }
    assert again == {"moved", "rotated", "fails"}


async def test_a_config_map_that_the_run_makes_reruns_its_reader_only_if_it_differs(refloat):
    refloat.configure(allow={"kinds": ["ConfigMap"]})
    settings = manifest("v1", "ConfigMap", "settings", data={"rate": "${{ params.rate }}"})
    by_output = mounted({"configMap": {"name": "${{ tasks.make.outputs.name }}"}})
    tasks = {
        "make": {"resource": settings, "outputs": {"name": "metadata.name"}},
        "read": {"command": ["cat", "/v/rate"], "pod": by_output},
        "fails": {"command": ["sh", "-c", "exit 1"], "after": "read"},
    }
    run = await refloat.run(
        {"params": {"rate": "low"}, "defaults": {"image": "python:3.11"}, "tasks": tasks}
    )
    forecast = await refloat.client.forecast(run.run_id)
    assert [each.action for each in forecast] == ["run", "undecided", "run"]
    await refloat.client.retry(run.run_id)
    assert attempts(await refloat.wait(run.run_id)) == {"make": 2, "read": 1, "fails": 2}
    await refloat.client.retry(run.run_id, params={"rate": "high"})
    assert await refloat.log(await refloat.wait(run.run_id), "read") == "high"


async def test_what_a_pod_wrote_is_kept_however_it_ended(refloat, cluster, tmp_path):
    def writes(then, **more):
        script = f'cd "$REFLOAT_OUTPUTS"; echo early > model; {then}'
        return {"script": script, "outputs": {"model": "path"}, **more}

    saves = "trap 'echo late > model; exit 0' TERM; echo holding; sleep 600 & wait"
    tasks = {
        "fails": writes("exit 1"),
        "deaf": writes("sleep 600", timeout=2),
        "evicted": writes(saves, retry={"system_limit": 0}),
        "cancelled": writes(saves),
    }
    run_id = await refloat.submit({"defaults": {"image": "python:3.11"}, "tasks": tasks})
    for node in ("cancelled", "evicted"):
        await refloat.printed(run_id, node, "holding")
    await cluster.evict(await cluster.pod_of("evicted"))
    for node in ("fails", "deaf", "evicted"):
        await refloat.until(run_id, "NodeFailed", node_id=node)
    await refloat.client.cancel(run_id)
    await refloat.wait(run_id)
    saved = [await refloat.client.download(run_id, n, "model", tmp_path / n) for n in tasks]
    assert [path.read_text() for path in saved] == ["early\n", "early\n", "late\n", "late\n"]

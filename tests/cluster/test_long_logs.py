"""Logs and metrics through the kubelet's own rotation, and through a change of executor."""

import asyncio

import pytest

from refloat_executor.storage.capped_log import SOURCE_GAP_NOTE
from tests.support.kubernetes import job
from tests.support.pipelines import stored_files, verdicts
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster

LINE = "0" * 1000 + "\n"
BELOW, REST = 10_000, 200
"""Together these lines pass the 10 MiB at which the kubelet rotates a log. The first do not."""


def flood(lines):
    return f"yes $(printf %01000d 0) | head -n {lines}"


def wait_for(name):
    return f"until [ -e /tmp/{name} ]; do sleep 0.1; done"


@pytest.mark.own_pod
async def test_rotation_and_adoption(start, runner, cluster, tmp_path):
    # What is rotated before the executor has read it is lost, so the task waits for its reader.
    kept = f"echo loss=1; {flood(BELOW)}; echo nearly; {wait_for('read')}; {flood(REST)}"
    kept += f"; {wait_for('rotated')}; echo going on; {wait_for('gate')}"
    # Only its first attempt finds the gate closed.
    lost = f'echo loss=2; [ "$REFLOAT_ATTEMPT" = 1 ] || exit 0; {wait_for("left")}; echo loss=3'
    search = {"search": {"space": {"x": [1]}, "minimize": "loss"}}
    tasks = {
        "task": search | {"image": "python:3.11", "script": kept},
        "job": search | {"resource": job(kept)},
        "lost": search
        | {"image": "python:3.11", "script": f"{lost}; {flood(BELOW + REST)}; {wait_for('gate')}"},
    }
    await start("compiler", "scheduler", "retry", "tuner")
    first = await start("executor")
    run_id = await runner.submit({"tasks": tasks})
    for name in tasks:
        await runner.printed(run_id, f"{name}[0]", "loss=" if name == "lost" else "nearly")
    names = [pod["metadata"]["name"] for pod in await cluster.pods()]
    pods = {name: next(pod for pod in names if f"{name}-" in pod) for name in tasks}

    async def touch(name, file):
        await cluster.do("exec", pods[name], "--", "touch", f"/tmp/{file}")

    async def until_rotated(name):
        async def is_rotated():
            await asyncio.sleep(0.5)
            return "loss=" not in await cluster.do("logs", pods[name], "--limit-bytes=20")

        await eventually(is_rotated)

    for name in ("task", "job"):
        await touch(name, "read")
    for name in ("task", "job"):
        await until_rotated(name)
        await touch(name, "rotated")
        await runner.printed(run_id, f"{name}[0]", "going on")
    await first.__aexit__(None, None, None)
    await touch("lost", "left")
    await until_rotated("lost")
    for name in tasks:
        await touch(name, "gate")
    await start("executor", home=tmp_path / "other", store=str(tmp_path / "home/store"))

    run = await runner.wait(run_id)
    for name in ("task", "job"):
        assert verdicts(run.node(f"{name}[0]")) == [None]
        assert run.node(name).outputs["best"]["metrics"] == {"loss": 1}
        printed = f"loss=1\n{LINE * BELOW}nearly\n{LINE * REST}going on\n"
        is_whole = await runner.log(run, f"{name}[0]") == printed
        assert is_whole, name
    assert verdicts(run.node("lost[0]")) == [("system", "metrics-lost"), None]
    assert (await runner.log(run, "lost[0]", 1)).startswith(f"loss=2\n{SOURCE_GAP_NOTE.decode()}")
    await eventually(lambda: not any("log-so-far" in str(p) for p in stored_files(tmp_path)))

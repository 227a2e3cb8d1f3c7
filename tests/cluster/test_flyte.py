"""Flyte's tasks as pods, and as the pods of a RayJob or a PyTorchJob."""

import asyncio
import signal
import textwrap
from pathlib import Path

import pytest

from tests.support import stand_ins
from tests.support.kubernetes import manifest
from tests.support.pipelines import verdicts
from tests.support.steps import Codebase

pytestmark = pytest.mark.cluster

HEAD = """
import time
from datetime import timedelta
from functools import partial
import flytekit
from flytekit import *
from flytekit.core.base_task import IgnoreOutputs
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.types.file import FlyteFile

task = partial(task, container_image="flyte:lab")
GO_ON = WorkflowFailurePolicy.FAIL_AFTER_EXECUTABLE_NODES_COMPLETE

def written(text):
    Path("written.txt").write_text(text)
    return FlyteFile("written.txt")
"""


def read(artifact):
    return Path(artifact["uri"].removeprefix("file://")).read_text()


@pytest.fixture
def flow(tmp_path):
    def write(body, **modules):
        return Codebase(tmp_path).write(HEAD + textwrap.dedent(body), **modules)

    return write


async def test_a_tasks_settings_reach_its_pod(refloat, flow, cluster, tmp_path):
    await cluster.apply(manifest("v1", "Secret", "keys", stringData={"token": "0123456789"}))
    Codebase(tmp_path).put_wheel("wheels")
    body = """
    from kubernetes.client import *

    label = V1EnvVarSource(field_ref=V1ObjectFieldSelector(field_path="metadata.labels['team']"))
    main = V1Container(name="primary", env=[V1EnvVar("TEAM", value_from=label)])
    template = PodTemplate(V1PodSpec(containers=[main]), labels={"team": "vision"})
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/refloat/work/codebase/wheels"}
    image = ImageSpec(base_image="flyte:lab", packages=["tiny"], env=offline)

    @task(pod_template=template, shared_memory="128Mi", secret_requests=[Secret("keys", "token")])
    def settings() -> FlyteFile:
        memory, token = os.statvfs("/dev/shm"), current_context().secrets.get("keys", "token")
        return written(f"{os.environ['TEAM']} {memory.f_blocks * memory.f_bsize >> 20} {len(token)}")

    @task(container_image=image)
    def installs(file: FlyteFile, folder: str) -> str:
        import tiny
        return f"{Path(file).read_text()} {tiny.SIZE} {image.is_container()}"

    @task(enable_deck=True)
    def shows():
        Deck("report", "<b>fine</b>")

    length = ContainerTask(
        "length", image="python:3.11", inputs=kwtypes(file=FlyteFile), outputs=kwtypes(size=int),
        input_data_dir="/var/in", output_data_dir="/var/out",
        command=["sh", "-c", "wc -c < /var/in/file > /var/out/size"],
    )

    @workflow
    def train() -> tuple[str, int]:
        file = settings()
        shows()
        return installs(file, "wheels"), length(file=file)
    """
    run = await refloat.run(flow(body))
    assert run.outputs == {"o0": "vision 128 10 7 True", "o1": 13}, run.cause
    assert "deck.html" in run.node("shows").outputs


RAY = """
import ray
import sums
from flytekitplugins.ray import HeadNodeConfig, RayJobConfig, WorkerNodeConfig

small = {"object-store-memory": "80000000"}
# A pod that requests no CPU gets almost none beside busy pods that do, and Ray then gives up its start.
share = {"requests": Resources(cpu="300m"), "limits": Resources(cpu="2", mem="2Gi")}
config = RayJobConfig(
    head_node_config=HeadNodeConfig(small | {"num-cpus": "0"}, **share),
    worker_node_config=[
        WorkerNodeConfig("few", 1, ray_start_params=small | {"num-cpus": "1"}, **share)
    ],
    runtime_env={"env_vars": {"BASE": "30"}},
)

@ray.remote
def on_worker(path, prefix):
    try:
        os.makedirs(f"{prefix}/lost")
    except OSError as error:
        return f"{sums.total(path) + int(os.environ['BASE'])} {os.uname().nodename[-5:]} {error.strerror}"

@task
def numbers() -> FlyteFile:
    return written("5 7")

@task(task_config=config, retries=3)
def spread(file: FlyteFile) -> tuple[str, FlyteFile]:
    told = ray.get(on_worker.remote(file.download(), current_context().raw_output_prefix))
    if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0":
        raise ValueError(f"not {told}")
    return told, written(told)

@workflow
def train() -> tuple[str, FlyteFile]:
    return spread(numbers())
"""


async def test_a_ray_task_fails_at_once_and_is_resumed_as_a_ray_job(refloat, flow, cluster):
    """Ray itself is real. The module `sums` is under src, where Ray would not look for it."""
    sums = "def total(path):\n    return sum(map(int, open(path).read().split()))"
    async with stand_ins.operating(cluster, "RayJob") as jobs:
        run = await refloat.run(flow(RAY, src__sums=sums))
        told = "42 few-0 Read-only file system"
        assert [each[0] for each in verdicts(run.node("spread"))] == ["fatal"], run.cause
        assert run.cause.message.endswith(f"ValueError: not {told}")
        await refloat.client.retry(run.run_id)
        run = await refloat.wait(run.run_id)
    assert run.outputs["o0"] == told, run.cause
    assert read(run.outputs["o1"]) == told
    assert len(jobs) == 2
    await cluster.wait_until_empty("pods,rayjobs")


PYTORCH = """
from flytekitplugins.kfpytorch import Master, PyTorch, Worker

config = PyTorch(master=Master(limits=Resources(mem="700Mi")), worker=Worker(replicas=1))
RANK = os.environ.get("RANK")

@task(task_config=config, retries=1)
def resumes(text: str) -> FlyteFile:
    checkpoint = current_context().checkpoint
    if checkpoint.read() is None and RANK == "0":
        checkpoint.write(b"saved")
        raise FlyteRecoverableException("again")
    return written(f"{text} {RANK} of {os.environ['WORLD_SIZE']} {checkpoint.read()}")

@task(task_config=config, retries=1)
def worker_fails() -> int:
    if RANK == "1":
        raise KeyError("no column")
    time.sleep(600)
    return 0

@workflow(failure_policy=GO_ON)
def train():
    resumes("rank")
    worker_fails()

@task(task_config=config)
def held() -> str:
    print("holding")
    while RANK == "0" and not os.path.exists("/tmp/gate"):
        time.sleep(0.1)
    return RANK
"""


async def test_a_pytorch_task_has_its_masters_result_and_any_pods_failure(refloat, flow, cluster):
    async with stand_ins.operating(cluster, "PyTorchJob"):
        run = await refloat.run(Path(f"{flow(PYTORCH)}:train"))
    assert [each and each[0] for each in verdicts(run.node("resumes"))] == ["user", None]
    assert read(run.node("resumes").outputs["o0"]) == "rank 0 of 2 b'saved'"
    [attempt] = run.node("worker_fails").attempts
    assert "-worker-0: " in attempt.failure.message and "KeyError" in attempt.failure.message
    await cluster.wait_until_empty("pods,pytorchjobs")


async def test_outputs_outlive_the_executor_that_read_them(start, runner, flow, cluster, cli, nats):
    """The executor dies after it has let the master end, and before the operator says so."""
    await start("compiler", "scheduler", "retry")
    executor = cli.start("serve", "executor", REFLOAT_NATS_URL=nats.url)
    async with stand_ins.operating(cluster, "PyTorchJob") as jobs:
        run_id = await runner.submit(Path(f"{flow(PYTORCH)}:held"))
        await runner.printed(run_id, "held", "master-0/pytorch] holding")
    [name] = jobs
    await cluster.do("exec", f"{name}-master-0", "--", "touch", "/tmp/gate")
    ended = "--for=jsonpath={.status.phase}=Succeeded"
    await cluster.do("wait", ended, "--timeout=5m", f"pod/{name}-master-0")
    await asyncio.to_thread(executor.signal(signal.SIGKILL).process.wait)
    status = {"conditions": [{"type": "Succeeded", "status": "True"}], "replicaStatuses": {}}
    await cluster.set_status("pytorchjob", name, status)
    await start("executor")
    run = await runner.wait(run_id)
    assert (run.outputs, verdicts(run.node("held"))) == ({"o0": "0"}, [None])

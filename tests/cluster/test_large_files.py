"""A large file by each route, with a real S3 server for the direct one."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import s3fs

from refloat.common.limits import MIB
from refloat.protocol.internal import Member
from refloat_executor.storage import store as stores
from tests.support.kubernetes import NODE_IP
from tests.support.nats import free_port
from tests.support.pipelines import stored_files, verdicts
from tests.support.waiting import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

SOURCE = """
defaults: {image: "python:3.11"}
tasks:
  make:
    script: |
      cd "$REFLOAT_OUTPUTS"; mkdir -p data/empty; printf '#!/bin/sh\\necho ran' > data/tool; chmod +x data/tool
      { head -c $MEGABYTES\\000000 /dev/zero; echo end; } > data/big
    env: {MEGABYTES: "${{ params.megabytes }}"}
    outputs: {data: path}
  use:
    command: [sh, -c, 'cd "$0"; ls -d empty; ./tool; stat -c %s big; tail -c 4 big', "${{ tasks.make.outputs.data }}"]
params: {megabytes: 300}
"""


def counter(process, file, name):
    lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


async def pass_a_large_file(start, runner, cli, nats):
    """Check that the executor's memory does not grow with an artifact, and return its process."""
    await start("compiler", "scheduler", "retry")
    executor = cli.start("serve", "executor", REFLOAT_NATS_URL=nats.url).process
    assert (await runner.run(SOURCE, {"megabytes": 1})).state == "succeeded"
    before = counter(executor, "status", "VmHWM")
    run = await runner.client.wait(await runner.submit(SOURCE))
    assert [verdicts(node) for node in run.nodes] == [[None], [None]]
    assert await runner.log(run, "use") == "empty\nran\n300000004\nend\n"
    assert counter(executor, "status", "VmHWM") - before < 64 * 1024
    return executor


@pytest.fixture
async def bucket(cluster, tmp_path, monkeypatch):
    """SeaweedFS on the node's network, which this machine reaches through a Unix socket."""
    weed = os.environ.get("REFLOAT_TEST_WEED")
    assert weed, "needs SeaweedFS: use scripts/test --cluster, or set REFLOAT_TEST_WEED"
    data = Path(tempfile.mkdtemp())
    ports, port = [free_port() for _ in range(9)], free_port()
    names = [
        f"-{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ] + ["-s3.port.iceberg"]
    options = [f"{name}={number}" for name, number in zip(names, ports, strict=True)]
    keys = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    for name, value in (
        keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    ).items():
        monkeypatch.setenv(name, value)
    cluster.on_node(
        weed,
        "server",
        "-s3",
        f"-dir={data}",
        f"-ip={NODE_IP}",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=100",
        "-volume.minFreeSpace=100MiB",  # Not 1% of what may be a large, shared disk.
        *options,
    )
    cluster.on_node("socat", f"UNIX-LISTEN:{data}/s3.sock,fork", f"TCP:{NODE_IP}:{ports[6]}")
    relay = await asyncio.create_subprocess_exec(
        "socat", "-lf/dev/null", f"TCP-LISTEN:{port},bind=127.0.0.1,fork", f"UNIX:{data}/s3.sock"
    )
    for_pods = keys | {"AWS_ENDPOINT_URL": f"http://{NODE_IP}:{ports[6]}"}
    await cluster.do(
        "create",
        "secret",
        "generic",
        "store",
        *(f"--from-literal={k}={v}" for k, v in for_pods.items()),
    )
    files = s3fs.S3FileSystem(skip_instance_cache=True)

    def ready():
        try:
            files.makedirs("runs", exist_ok=True)
            # After its first write it refuses others for a while.
            for name in ("first", "second"):
                files.pipe_file(f"runs/{name}", bytes(1_000_000))
        except Exception:
            return False
        return True

    await eventually(lambda: asyncio.to_thread(ready))
    monkeypatch.setenv("REFLOAT_STORE", "s3://runs/refloat")
    monkeypatch.setenv("REFLOAT_DIRECT_IMAGE", os.environ["REFLOAT_TEST_IMAGE"])
    monkeypatch.setenv("REFLOAT_DIRECT_SECRET", "store")
    yield files
    relay.kill()
    await relay.wait()
    shutil.rmtree(data, ignore_errors=True)


async def test_by_relay(start, runner, cluster, cli, nats, tmp_path):
    async def saves():
        return [path for path in stored_files(tmp_path) if path.suffix == ".saved"]

    await pass_a_large_file(start, runner, cli, nats)
    await save_a_checkpoint_while_it_is_replaced(runner, cluster, saves)
    shutil.rmtree(tmp_path / "home/store")


async def test_direct(bucket, start, runner, cluster, cli, nats, tmp_path):
    executor = await pass_a_large_file(start, runner, cli, nats)
    assert counter(executor, "io", "wchar") < 100_000_000, "the bytes skip the executor"
    await check_checkpoints_credentials_and_links(runner, tmp_path)
    await save_a_checkpoint_while_it_is_replaced(
        runner, cluster, lambda: asyncio.to_thread(bucket.glob, "runs/**/*.saved")
    )


def test_parts_grow_with_the_file(bucket, tmp_path, monkeypatch):
    """With a limit of two parts, a file of 48 MiB is as one of 160 GiB is with the real limit."""
    for name, value in {"_MAX_PARTS": 2, "_BLOCK": 5 * MIB, "_COPIED_IN_PARTS": 32 * MIB}.items():
        monkeypatch.setattr(stores, name, value)
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 32 * MIB)
    store, file = stores.RemoteStore("s3://runs/parts"), tmp_path / "large"
    file.write_bytes(os.urandom(48 * MIB))
    store.put_path(file, "checkpoint")
    digest = store.put_file(file, "draft/artifact", move=False)
    store.publish("draft", "final", [Member(name="artifact", size=48 * MIB)])
    for key in ("checkpoint", "draft/artifact", "final/artifact"):
        assert store.hash_file(key) == digest
        # The ETag of an object that was sent in parts ends with their number.
        assert bucket.info(f"runs/parts/{key}")["ETag"].endswith('-2"'), key


async def save_a_checkpoint_while_it_is_replaced(runner, cluster, saves):
    """The task replaces its large file while that is being saved, and is then killed."""
    run_id = await runner.submit("""
        tasks:
          fit:
            image: "python:3.11"
            checkpoint: {every: 1s}
            script: |
              cd "$REFLOAT_CHECKPOINT"
              [ $REFLOAT_ATTEMPT = 1 ] || { stat -c %s weights; tail -c 4 weights; exit; }
              while true; do
                truncate -s 30M new; echo end >> new; mv new weights; echo written; sleep 0.5
              done
        """)
    await runner.printed(run_id, "fit", "written")
    markers = set(await saves())
    wanted = len(markers) + 2  # The next save may have begun before the file was there.

    async def has_saved():
        markers.update(await saves())
        return len(markers) >= wanted

    await eventually(has_saved)
    await cluster.do("delete", "pod", await cluster.pod_of("fit"), "--force", "--grace-period=0")
    assert await runner.log(await runner.wait(run_id), "fit") == "31457284\nend\n"


async def check_checkpoints_credentials_and_links(runner, tmp_path):
    """A checkpoint is restored, the task never sees the bucket's keys, and a link is refused."""
    run = await runner.run("""
        defaults: {image: "python:3.11"}
        tasks:
          resumes:
            script: cd "$REFLOAT_CHECKPOINT"; cp step "$REFLOAT_OUTPUTS" && exit; echo 41 > step; env | grep AWS_; exit 1
            checkpoint: {every: 1h}
            retry: {limit: 1, backoff: 0}
            outputs: {step: path}
          links:
            script: ln -s /etc/passwd "$REFLOAT_OUTPUTS/data"
            outputs: {data: path}
        """)
    assert "AWS_" not in await runner.log(run, "resumes", 1)
    assert (
        await runner.client.download(run.run_id, "resumes", "step", tmp_path / "step")
    ).read_text() == "41\n"
    assert run.node("links").reason == "output data: it links out of /refloat"

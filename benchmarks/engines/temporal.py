"""Temporal's dev server on a SQLite file, with one Python worker and ordinary activities.

SQLite syncs its log at each commit (synchronous=FULL), as Refloat's server does.
It is tuned: WAL, one task-queue partition, eager activities, eager start,
and 1,000 polls a second of the transfer queue (the default of 20 puts a floor of 50 ms on a step).
It runs without the workflow sandbox and the UI.
"""

import asyncio
import contextlib
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import harness

OPTIONS = [
    "--sqlite-pragma=journal_mode=wal",
    "--sqlite-pragma=synchronous=full",
    "--dynamic-config-value=matching.numTaskqueueReadPartitions=1",
    "--dynamic-config-value=matching.numTaskqueueWritePartitions=1",
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=1000",
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
    "--dynamic-config-value=system.enableEagerWorkflowStart=true",
    "--dynamic-config-value=frontend.enableServerVersionCheck=false",
]


@activity.defn
def step() -> None:
    harness.task()


def call():
    return workflow.execute_activity(step, start_to_close_timeout=timedelta(minutes=5))


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, size: int) -> None:
        for _ in range(size):
            await call()


@workflow.defn
class Fanout:
    @workflow.run
    async def run(self, size: int) -> None:
        await asyncio.gather(*(call() for _ in range(size)))


async def connect(port):
    """The port opens a moment before the server is healthy."""
    for _ in range(200):
        with contextlib.suppress(RuntimeError):
            return await Client.connect(f"127.0.0.1:{port}")
        await asyncio.sleep(0.05)
    raise SystemExit("Temporal did not become healthy")


async def main(port):
    client = await connect(port)
    loop, limit = asyncio.get_running_loop(), asyncio.Semaphore(harness.SLOTS)

    async def one(definition, size):
        async with limit:
            await client.execute_workflow(
                definition.run,
                size,
                id=uuid.uuid4().hex,
                task_queue="bench",
                request_eager_start=True,
            )

    async def workload(shape, size):
        if shape == "runs":
            await asyncio.gather(*(one(Chain, harness.STEPS) for _ in range(size)))
        else:
            await one(Chain if shape == "chain" else Fanout, size)

    def run(shape, size):
        asyncio.run_coroutine_threadsafe(workload(shape, size), loop).result(240)

    with ThreadPoolExecutor(harness.SLOTS) as pool:
        async with Worker(
            client,
            task_queue="bench",
            workflows=[Chain, Fanout],
            activities=[step],
            activity_executor=pool,
            max_concurrent_activities=harness.SLOTS,
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            await asyncio.to_thread(harness.measure, run)


if __name__ == "__main__":
    port = harness.free_port()
    with harness.scratch() as folder:
        command = [os.environ.get("TEMPORAL_BIN", "temporal"), "server", "start-dev", "--headless"]
        command += ["--ip=127.0.0.1", f"--port={port}", f"--db-filename={folder}/db", *OPTIONS]
        env = {"HOME": str(folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with harness.server(command, folder / "log", port, **env):
            asyncio.run(main(port))

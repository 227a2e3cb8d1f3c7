"""DBOS, a library with no server, on a SQLite file in WAL mode that is synced at each commit.

Its steps run inside their workflow's process. With QUEUED=1 each goes through a durable queue that
is polled every 10 ms, which is the closer match for an executor that can be somewhere else.
"""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS
from sqlalchemy import Engine, event

from benchmarks import harness

POLL = 0.01
QUEUED = bool(os.environ.get("QUEUED"))


@DBOS.step()
def step() -> None:
    harness.task()


@DBOS.step()
async def parallel_step() -> None:
    await asyncio.to_thread(harness.task)


@DBOS.workflow()
def queued_task() -> None:
    harness.task()


@DBOS.workflow()
def chain(size: int) -> None:
    for _ in range(size):
        if QUEUED:
            DBOS.enqueue_workflow("tasks", queued_task).get_result(polling_interval_sec=POLL)
        else:
            step()


@DBOS.workflow()
def queued_fanout(size: int) -> None:
    for handle in [DBOS.enqueue_workflow("tasks", queued_task) for _ in range(size)]:
        handle.get_result(polling_interval_sec=POLL)


@DBOS.workflow()
async def fanout(size: int) -> None:
    await asyncio.gather(*(parallel_step() for _ in range(size)))


def run(shape, size):
    if shape == "runs":
        with ThreadPoolExecutor(harness.SLOTS) as pool:
            list(pool.map(chain, [harness.STEPS] * size))
    elif shape == "chain":
        chain(size)
    elif QUEUED:
        queued_fanout(size)
    else:
        loop.run_until_complete(fanout(size))


@event.listens_for(Engine, "connect")
def use_wal(connection, _):
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


if __name__ == "__main__":
    with harness.scratch() as folder:
        loop = asyncio.new_event_loop()
        DBOS(
            config={
                "name": "bench",
                "system_database_url": f"sqlite:///{folder}/dbos.sqlite",
                "enable_otlp": False,
                "log_level": "WARNING",
                # Parallel steps share this pool. Queued tasks are capped by their queue.
                "max_executor_threads": None if QUEUED else harness.SLOTS,
            }
        )
        DBOS.launch()
        try:
            if QUEUED:
                DBOS.register_queue(
                    "tasks", worker_concurrency=harness.SLOTS, polling_interval_sec=POLL
                )
            harness.measure(run)
        finally:
            DBOS.destroy()

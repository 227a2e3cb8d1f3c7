"""A Prefect 3 server on SQLite, with flows called in this process and not by a worker.

Caching, result persistence, log shipping and the UI are off, and the server writes task states in
batches. Prefect reports those after the fact; the time is the flow's, and does not wait for them.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import harness

FLOWS_IN_FLIGHT = 4
"""With 32, the server answers 503."""
SETTINGS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
    "PREFECT_LOGGING_LEVEL": "WARNING",
    "PREFECT_LOGGING_TO_API_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "0.5",
}


def main():
    # Prefect reads its settings, analytics included, when it is imported.
    from prefect import flow, task
    from prefect.cache_policies import NO_CACHE
    from prefect.events.worker import EventsWorker
    from prefect.task_runners import ThreadPoolTaskRunner

    @task(cache_policy=NO_CACHE, persist_result=False)
    def step() -> None:
        harness.task()

    @flow
    def chain(size: int) -> None:
        for _ in range(size):
            step()

    @flow(task_runner=ThreadPoolTaskRunner(max_workers=harness.SLOTS))
    def fanout(size: int) -> None:
        for future in [step.submit() for _ in range(size)]:
            future.result()

    def run(shape, size):
        if shape == "runs":
            with ThreadPoolExecutor(FLOWS_IN_FLIGHT) as pool:
                list(pool.map(chain, [harness.STEPS] * size))
        else:
            (chain if shape == "chain" else fanout)(size)

    harness.measure(run)
    EventsWorker.drain_all(timeout=10)


if __name__ == "__main__":
    port = harness.free_port()
    with harness.scratch() as folder:
        api = f"http://127.0.0.1:{port}/api"
        os.environ.update(SETTINGS, PREFECT_HOME=str(folder), PREFECT_API_URL=api)
        cli = str(Path(sys.executable).with_name("prefect"))
        command = [cli, "server", "start", "--host=127.0.0.1", f"--port={port}", "--analytics-off"]
        with harness.server(command, folder / "log", port, HOME=str(folder)):
            main()

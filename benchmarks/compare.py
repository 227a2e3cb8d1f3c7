"""Runs the same workloads on every engine, and prints each one's speed beside Temporal's.

The engines take turns in each round, so that a slow period of the machine affects all of them.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from statistics import median

from benchmarks import harness

ENGINES = {
    "floor": ("floor", {}),
    "Refloat, services apart": ("refloat", {"SEPARATE": "1"}),
    "Refloat, `refloat up`": ("refloat", {}),
    "Temporal": ("temporal", {}),
    "DBOS, steps in process": ("dbos", {}),
    "DBOS, steps queued": ("dbos", {"QUEUED": "1"}),
    "Prefect": ("prefect", {}),
}
ONCE = ("DBOS, steps queued", "Prefect")
"""These engines run in the first round only. They are too far behind for more rounds to matter."""


def command(module):
    """Returns the command that runs an engine's module. Other engines have a Python of their own."""
    python = sys.executable if module in ("floor", "refloat") else os.environ["PEERS_PYTHON"]
    return [python, "-m", f"benchmarks.engines.{module}"]


def main(rounds):
    workloads = [f"{shape}={size}" for shape, size in harness.WORKLOADS.items()]
    seconds, cpu = defaultdict(list), defaultdict(list)
    for number in range(rounds):
        for name, (module, env) in ENGINES.items():
            if number and name in ONCE:
                continue
            # Prefect's server may answer 503 under this load. What it finished by then counts.
            argv, check = [*command(module), *workloads], module != "prefect"
            finished = subprocess.run(
                argv, env=os.environ | env, stdout=subprocess.PIPE, check=check
            )
            for result in map(json.loads, finished.stdout.splitlines()):
                seconds[name, result["shape"]].append(result["seconds"])
                cpu[name, result["shape"]].append(result["cpu"])
    for shape, size in harness.WORKLOADS.items():
        print(f"\n{shape} of {size}")
        for name in ENGINES:
            times, tasks = seconds[name, shape], harness.task_count(shape, size)
            if not times:
                print(f"  {name:24} did not finish")
                continue
            typical = median(times)
            pace = (
                f"{1000 * typical / size:.1f} ms a step"
                if shape == "chain"
                else f"{size / typical:.0f} a second"
            )
            print(
                f"  {name:24} {pace:>16}  {median(seconds['Temporal', shape]) / typical:5.2f}x Temporal"
                f"  {1000 * median(cpu[name, shape]) / tasks:5.1f} ms of CPU a task"
                f"  ({min(times):.2f} to {max(times):.2f} s)"
            )

"""Times a cold start: from nothing running and nothing stored until one task is reported done."""

import subprocess
import time
from statistics import median

from benchmarks import compare, harness, installation


def time_command(command, word):
    """Returns the seconds until `command` last prints `word`, and until it has exited."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        printed_after = [time.perf_counter() - start for line in process.stdout if word in line]
    if process.returncode or not printed_after:
        raise SystemExit(f"{command} failed")
    return printed_after[-1], time.perf_counter() - start


def main(rounds):
    times = {"Refloat": [], "Temporal": [], "Prefect": []}
    for _ in range(rounds):
        with harness.scratch() as folder:
            path = installation.pipeline(folder, "chain", 1)
            command = [installation.REFLOAT, "run", path, f"--home={folder}/home"]
            times["Refloat"].append(time_command(command, "succeeded"))
        for name in ("Temporal", "Prefect"):
            times[name].append(time_command([*compare.command(name.lower()), "cold"], "done"))
    result = {name: median(each[0] for each in pairs) for name, pairs in times.items()}
    for name, pairs in times.items():
        print(
            f"  {name:9} {result[name]:5.2f} s, {result[name] / result['Temporal']:.2f} of Temporal's;"
            f" exited after {median(each[1] for each in pairs):.2f} s"
        )

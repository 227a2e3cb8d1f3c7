"""Python steps: what one costs, a chain against Metaflow's, and a rerun from the cache."""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

import refloat
from benchmarks import harness, installation

CHAIN = """
import refloat
{imports}

@refloat.task(cache={cache})
def add_one(number):
    return number + 1

@refloat.pipeline
def chain():
    number = 0
    for _ in range({length}):
        number = add_one(number)
    return number
"""
LONG, SHORT = 100, 10


def write_chain(folder, length, imports="", *, cache=False):
    folder.mkdir()
    (folder / "chain.py").write_text(CHAIN.format(imports=imports, cache=cache, length=length))
    return folder / "chain.py"


def write_flow(folder):
    """Metaflow's own `start` and `end` are two of the ten steps."""
    names = ["start", *(f"step{n}" for n in range(SHORT - 2)), "end"]
    lines = ["from metaflow import FlowSpec, step", "class Chain(FlowSpec):"]
    for name, following in pairwise([*names, None]):
        number = "1" if name == "start" else "self.number + 1"
        last = f"self.next(self.{following})" if following else f"assert self.number == {SHORT}"
        lines += ["  @step", f"  def {name}(self):", f"    self.number = {number}", f"    {last}"]
    folder.mkdir()
    (folder / "flow.py").write_text("\n".join([*lines, "if __name__ == '__main__':", "  Chain()"]))
    return folder / "flow.py"


def timed(argv, folder, **variables):
    """The seconds that a command takes, and what it prints."""
    began = time.perf_counter()
    done = subprocess.run(
        argv, cwd=folder, env=os.environ | variables, capture_output=True, check=True
    )
    return time.perf_counter() - began, done.stdout


def run_command(file, home, length):
    """The seconds that `refloat run` takes, and the run."""
    argv = [installation.REFLOAT, "run", file, "--json"]
    seconds, printed = timed(argv, file.parent, REFLOAT_HOME=str(home))
    if (run := json.loads(printed))["outputs"] != {"result": length}:
        raise SystemExit(f"the chain gave {run['outputs']}")
    return seconds, run


def submit_and_wait(client, file, length):
    """The seconds from the submission, which traces the file, until the end, and the run."""
    began = time.perf_counter()
    if (run := client.wait(client.submit(file))).outputs != {"result": length}:
        raise SystemExit(f"the chain gave {run.outputs}")
    return time.perf_counter() - began, run


def cost_of_a_step(folder, rounds):
    with (
        installation.embedded(folder / "warm") as running,
        refloat.BlockingClient(running.url) as client,
    ):
        for name, imports in {"nothing": "", "numpy": "import numpy"}.items():
            file, steps, bare = write_chain(folder / name, LONG, imports), [], []
            for _ in range(rounds):
                steps.append(submit_and_wait(client, file, LONG)[0])
                argv = [sys.executable, "-c", imports]
                bare.append(sum(timed(argv, folder)[0] for _ in range(LONG)))
            step, python = (median(each) / LONG * 1000 for each in (steps, bare))
            print(
                f"  importing {name}: a step {step:.1f} ms, Python alone {python:.1f} ms, {step - python:+.1f}"
            )


def against_metaflow(folder, rounds):
    file, flow = write_chain(folder / "short", SHORT), write_flow(folder / "flow")
    argv = [
        os.environ["PEERS_PYTHON"],
        flow,
        "--no-pylint",
        "--datastore=local",
        "--metadata=local",
        "run",
    ]
    with (
        installation.embedded(folder / "warm") as running,
        refloat.BlockingClient(running.url) as client,
    ):
        runs = {
            "Metaflow": lambda: timed(argv, flow.parent, USERNAME="benchmark"),
            "refloat run": lambda: run_command(file, folder / "cold", SHORT),
            "a warm engine": lambda: submit_and_wait(client, file, SHORT),
        }
        times = [{name: run()[0] for name, run in runs.items()} for _ in range(rounds + 1)]
    seconds = {name: median(each[name] for each in times[1:]) for name in runs}
    for name, each in seconds.items():
        print(f"  a chain of {SHORT}, {name}: {each:.2f} s, {seconds['Metaflow'] / each:.1f}x")


def cached_rerun(folder, rounds):
    file = write_chain(folder / "cached", LONG, cache=True)
    _, *reruns = (run_command(file, folder / "cold", LONG) for _ in range(rounds + 1))
    if not all(node["cached_from"] for _, run in reruns for node in run["nodes"]):
        raise SystemExit("a step ran again")
    print(f"  a rerun of {LONG} cached steps: {median(each for each, _ in reruns):.2f} s")


def main(rounds):
    with harness.scratch() as folder:
        for part in (cost_of_a_step, against_metaflow, cached_rerun):
            part(folder, rounds)

"""What a Flyte task costs under Refloat, against `pyflyte-execute` alone."""

import sys
from pathlib import Path
from statistics import median

from flyteidl.core.literals_pb2 import LiteralMap

import refloat
from benchmarks import harness, installation
from benchmarks.steps import timed

LENGTH = 10
CHAIN = f"""
from flytekit import task, workflow

@task
def add_one(number: int) -> int:
    return number + 1

@workflow
def chain() -> int:
    number = 0
    for _ in range({LENGTH}):
        number = add_one(number=number)
    return number
"""


def alone(codebase, scratch):
    """The seconds for one task, with the command that Flyte's pods run."""
    values = LiteralMap()
    values.literals["number"].scalar.primitive.integer = 1
    (scratch / "inputs.pb").write_bytes(values.SerializeToString())
    argv = [Path(sys.executable).with_name("pyflyte-execute"), "--inputs", scratch / "inputs.pb"]
    argv += ["--output-prefix", scratch, "--raw-output-data-prefix", scratch / "raw"]
    argv += ["--resolver", "flytekit.core.python_auto_container.default_task_resolver"]
    argv += ["--", "task-module", "chain", "task-name", "add_one"]
    seconds = timed(argv, codebase, PYTHONPATH=str(codebase), TMPDIR=str(scratch))[0]
    values.ParseFromString((scratch / "outputs.pb").read_bytes())
    if values.literals["o0"].scalar.primitive.integer != 2:
        raise SystemExit(f"pyflyte-execute gave {values}")
    return seconds


def under_refloat(client, file):
    """The seconds for each task, from the first one's scheduling until the end of the run."""
    if (run := client.wait(client.submit(file))).outputs != {"o0": LENGTH}:
        raise SystemExit(f"the chain gave {run.outputs}")
    times = [each.time for each in client.events(run.run_id) if each.type != "RunSubmitted"]
    return (times[-1] - times[0]).total_seconds() / LENGTH


def main(rounds):
    with (
        harness.scratch() as folder,
        installation.embedded(folder / "home") as running,
        refloat.BlockingClient(running.url) as client,
    ):
        (codebase := folder / "codebase").mkdir()
        (codebase / "chain.py").write_text(CHAIN)
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(under_refloat(client, codebase / "chain.py"))
            theirs.append(sum(alone(codebase, folder) for _ in range(LENGTH)) / LENGTH)
        ours, theirs = median(ours), median(theirs)
        print(f"  a task {ours:.2f} s, pyflyte-execute alone {theirs:.2f} s, {ours - theirs:+.2f}")

"""A chain of KFP components, compiled with the SDK's defaults, against kfp.local."""

import contextlib
import io
import os
import time
from functools import partial
from statistics import median

from kfp import compiler, dsl, local

import refloat
from benchmarks import harness, installation

LENGTH = 10


@dsl.component(base_image="python:3.11")
def add_one(number: int) -> int:
    return number + 1


@dsl.pipeline
def chain(start: int) -> int:
    number = start
    for _ in range(LENGTH):
        number = add_one(number=number).output
    return number


def timed(run, start):
    """Runs the chain, checks its result, and returns the elapsed seconds and the CPU seconds."""
    cpu, began = harness.cpu_seconds(os.getpid()), time.perf_counter()
    if (result := run(start)) != start + LENGTH:
        raise SystemExit(f"the chain gave {result}")
    return time.perf_counter() - began, harness.cpu_seconds(os.getpid()) - cpu


def main(rounds):
    with (
        harness.scratch() as folder,
        installation.embedded(folder) as running,
        refloat.BlockingClient(running.url) as client,
    ):
        compiler.Compiler().compile(chain, package := str(folder / "chain.yaml"))
        local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(folder / "local"))

        def on_refloat(start, reuse=False):
            run_id = client.submit(package, {"start": start}, reuse=reuse)
            return client.wait(run_id).outputs["Output"]

        def on_local(start):
            with contextlib.redirect_stdout(io.StringIO()):
                return chain(start=start).output

        # Each round has numbers of its own, so that nothing comes from the cache.
        runs = {
            "Refloat": on_refloat,
            "--reuse": partial(on_refloat, reuse=True),
            "kfp.local": on_local,
        }
        times = [
            {name: timed(run, 1000 * n + 100 * k) for k, (name, run) in enumerate(runs.items())}
            for n in range(rounds + 1)
        ]
    wall, cpu = (
        {name: median(each[name][i] for each in times[1:]) for name in runs} for i in (0, 1)
    )
    for name in runs:
        print(
            f"  {name:10} {wall[name]:5.2f} s, {wall['kfp.local'] / wall[name]:.1f}x kfp.local;"
            f" {cpu[name]:.2f} s of CPU, {cpu['kfp.local'] / cpu[name]:.1f}x;"
            f" the first time {times[0][name][0]:.2f} s"
        )

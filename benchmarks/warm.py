"""Warm workers against cold starts: a chain of pods that passes a file, and a search.

The cold runs are shorter, as each of their tasks costs the same. Times are for one task.
"""

import asyncio
import json
import time
from statistics import median

import refloat
from benchmarks import harness, installation, pods

CHAIN = {True: 200, False: 10}
TRIALS = {True: 500, False: 20}
FIT = """
import refloat
from sklearn.datasets import load_iris
from sklearn.linear_model import RidgeClassifier

@refloat.task
def fit(alpha):
    rows, labels = load_iris(return_X_y=True)
    refloat.report(score=RidgeClassifier(alpha).fit(rows, labels).score(rows, labels))

@refloat.pipeline(image="kfp-python:lab")
def tune():
    space = {"alpha": {"min": 0.01, "max": 10.0}}
    search = {"space": space, "maximize": "score", "algorithm": "random", "trials": TRIALS}
    fit.options(search=search, parallelism=2)()
"""


def chain(folder, reuse):
    return pods.with_files(folder, "chain", CHAIN[reuse]), CHAIN[reuse]


def search(folder, reuse):
    (folder / "codebase").mkdir(exist_ok=True)
    (path := folder / "codebase/tune.py").write_text(
        FIT.replace("TRIALS", json.dumps(TRIALS[reuse]))
    )
    return path, TRIALS[reuse]


async def compare(url, folder, backend, work, rounds):
    times = {True: [], False: []}
    async with refloat.Client(url) as client:
        for reuse in [True, False] * rounds:
            path, tasks = work(folder, reuse)
            began = time.perf_counter()
            run_id = await client.submit(path, backend=backend, reuse=reuse)
            if (done := await installation.follow(client, run_id)) != tasks:
                raise SystemExit(f"{done} tasks succeeded, and not {tasks}")
            times[reuse].append(1000 * (time.perf_counter() - began) / tasks)
    warm, cold = median(times[True]), median(times[False])
    print(
        f"  {work.__name__} on {backend}: warm {warm:.1f} ms, cold {cold:.0f} ms, {cold / warm:.1f}x",
        flush=True,
    )


def main(rounds):
    with harness.scratch() as folder, pods.lab_cluster(folder):
        for backend, work in (("kubernetes", chain), ("kubernetes", search), ("process", search)):
            with installation.embedded(folder / "home", REFLOAT_BACKEND=backend) as running:
                asyncio.run(compare(running.url, folder, backend, work, rounds))

"""How long a filtered or sorted page of 50,000 runs takes, through a gateway and on the bus.

A list reads only the run index. So a few runs are real, and the index is then filled with varied
copies of their entries. Beside each time is the CPU time of all that took part, which other work on
the machine changes far less.
"""

import asyncio
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

import refloat
from benchmarks import harness, installation

RUNS = 50_000
_REAL = 20
"""So many of each kind: succeeded, failed, and waiting for approval."""
_TOKEN = "the-token-of-the-benchmark"
_DAYS = 90
_PAGES = (
    "runs",
    "runs?name=train-7&state=failed",
    "runs?label=team%3Dt3&label=published%3Dtrue&by=user-5",
    "runs?search=-4999",
    "runs?sort=-metrics.fit.m0",
    "runs?sort=duration",
    "runs?name=train-7&sort=params.p0",
    "attention",
    "attention?days=90",
    "choices",
)
_COMMANDS = ("", "--name train-7 --state failed", "--label none", "--sort -metrics.fit.m0")


def source(ending):
    report = "echo reported metrics: " + " ".join(f"m{n}=0.{n}" for n in range(10))
    tasks = {"fit": {"script": report}, "end": {"after": ["fit"], **ending}}
    return {"name": "train", "params": {f"p{n}": 0.5 for n in range(8)}, "tasks": tasks}


def copy_of(run, number, draw):
    start = datetime.now(UTC) - timedelta(days=_DAYS) * (1 - number / RUNS)
    changes = {
        "run_id": f"copy-{number}",
        "name": f"train-{draw.randrange(50)}",
        "submitted_by": f"user-{draw.randrange(20)}",
        "labels": {"team": f"t{draw.randrange(10)}", "published": json.dumps(draw.random() < 0.1)},
        "params": {name: draw.random() for name in run.params},
        "metrics": {name: draw.random() for name in run.metrics},
        "started_at": start,
        "finished_at": start + timedelta(seconds=100 * draw.random()),
    }
    return run.model_copy(update=changes)


async def fill(url):
    """One run in ten has failed."""
    async with refloat.Client(url) as client:
        for _ in range(_REAL):
            await client.submit(source({"approval": "Publish?"}))
            for program in ("true", "false"):
                await client.wait(await client.submit(source({"command": [program], "retry": 0})))
        [good], [bad] = [await client.list(1, state=each) for each in ("succeeded", "failed")]
        bus, draw, acks = client._bus, random.Random(0), []
        for number in range(RUNS - 3 * _REAL):
            run = copy_of(good if number % 10 else bad, number, draw)
            subject = f"$KV.{bus.topology.index_bucket}.{run.run_id}"
            acks.append(await bus.post(subject, run.model_dump_json().encode()))
            if len(acks) > 100:
                await acks.pop(0)
        for ack in acks:
            await ack


async def delete_one(url):
    async with refloat.Client(url) as client:
        runs = await client.list(name="train", state="succeeded")
        await client.delete(runs[0].run_id)
        while len(await client.list(name="train", state="succeeded")) == len(runs):
            await asyncio.sleep(0.1)


@contextmanager
def gateway(home, url):
    """Yields its process id, its URL, and a function that fetches a path of its API."""
    port = harness.free_port()
    env = {"REFLOAT_NATS_URL": url, "REFLOAT_HTTP_PORT": str(port), "REFLOAT_HTTP_TOKEN": _TOKEN}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {_TOKEN}")]

    def get(path):
        with opener.open(f"http://127.0.0.1:{port}/api/v1/{path}") as reply:
            return json.load(reply)

    command = [installation.REFLOAT, "serve", "gateway", f"--home={home}"]
    with harness.server(command, home / "gateway.log", '"ready"', **env) as pid:
        yield pid, f"http://127.0.0.1:{port}", get


def timed(call, *pids):
    """The seconds that a call takes, and the CPU seconds of these servers and of a command."""

    def cpu():
        return harness.cpu_seconds(*pids) + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, start = cpu(), time.perf_counter()
    call()
    return time.perf_counter() - start, cpu() - before


def report(what, times):
    seconds, cpu = zip(*times, strict=True)
    print(
        f"{what}: {statistics.median(seconds):.2f} s, at worst {max(seconds):.2f}, with {statistics.median(cpu):.2f} s of CPU at a load of {os.getloadavg()[0]:.1f}",
        flush=True,
    )


def measure(home, running, rounds):
    nats, starts, firsts = running.pids["nats"], [], []
    for _ in range(rounds):
        began, cpu = time.perf_counter(), harness.cpu_seconds(nats)
        with gateway(home, running.url) as (pid, _, get):
            starts.append((time.perf_counter() - began, harness.cpu_seconds(pid, nats) - cpu))
            firsts.append(timed(lambda: get(_PAGES[1]), pid, nats))
    report("starting the gateway", starts)
    report("its first page", firsts)
    with gateway(home, running.url) as (pid, url, get):
        if (total := get("runs")["total"]) != RUNS:
            raise SystemExit(f"there are {total} runs, and not {RUNS}")
        for path in _PAGES:
            report(path, [timed(partial(get, path), pid, nats) for _ in range(rounds)])
        asyncio.run(delete_one(running.url))
        report("the first page after a delete", [timed(lambda: get(_PAGES[1]), pid, nats)])
        print(f"the gateway has {harness.megabytes(pid, 'VmRSS'):.0f} MB", flush=True)
        places = {
            "through the gateway": {"REFLOAT_URL": url, "REFLOAT_TOKEN": _TOKEN},
            "on the bus": {"REFLOAT_NATS_URL": running.url},
        }
        for (place, settings), options in itertools.product(places.items(), _COMMANDS):
            words = [installation.REFLOAT, "list", *options.split()]
            env = os.environ | settings | {"REFLOAT_HOME": str(home)}
            run = partial(subprocess.run, words, env=env, check=True, capture_output=True)
            report(f"list {options} {place}", [timed(run, pid, nats) for _ in range(rounds)])


def main(rounds):
    with harness.scratch() as folder, installation.separate(folder) as running:
        asyncio.run(fill(running.url))
        measure(folder, running, rounds)

"""A loop of 1,000,000 against loops of 10,000, of which half run before it and half after.

The large one runs once, because it takes about an hour. Each run has a new installation.
"""

import asyncio
import time
from statistics import median

import refloat
from benchmarks import harness
from benchmarks.installation import pipeline
from benchmarks.scale import installed

SMALL, LARGE = 10_000, 1_000_000


async def costs(size):
    """Returns the milliseconds for each task, and the kilobytes that each adds to each process."""
    async with installed() as (folder, running, client):
        before = {name: harness.megabytes(pid) for name, pid in running.pids.items()}
        began = last = time.perf_counter()
        done = 0
        async for event in client.events(await client.submit(pipeline(folder, "fanout", size))):
            if isinstance(event, refloat.NodeSucceeded) and (done := done + 1) % 100_000 == 0:
                pace = (time.perf_counter() - last) / 100
                peaks = {name: round(harness.megabytes(pid)) for name, pid in running.pids.items()}
                print(f"  up to {done:,}: {pace:.2f} ms a task. Peak MB: {peaks}", flush=True)
                last = time.perf_counter()
        if done != size or not isinstance(event, refloat.RunSucceeded):
            raise SystemExit(f"{done} tasks succeeded, and then came {event}")
        return {"ms": 1000 * (time.perf_counter() - began) / size} | {
            f"KB in {name}": 1024 * (harness.megabytes(running.pids[name]) - before[name]) / size
            for name in ("scheduler", "executor", "nats")
        }


def main(rounds):
    small = [asyncio.run(costs(SMALL)) for _ in range(rounds - rounds // 2)]
    large = asyncio.run(costs(LARGE))
    small += [asyncio.run(costs(SMALL)) for _ in range(rounds // 2)]
    for name, each in large.items():
        usual = median(found[name] for found in small)
        print(f"  {name} for a task: {usual:.2f} at {SMALL:,}, and {each:.2f} at {LARGE:,}")

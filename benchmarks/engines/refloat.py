"""Refloat with its defaults: `refloat up`, or with SEPARATE=1 a process for each service."""

import asyncio
import os

import refloat
from benchmarks import harness, installation


async def main(folder, running):
    limit, loop = asyncio.Semaphore(harness.SLOTS), asyncio.get_running_loop()

    async def one(path):
        async with limit:
            count = await installation.follow(client, await client.submit(path))
            harness.done.extend([None] * count)

    async def workload(shape, size):
        if shape == "runs":
            path = installation.pipeline(folder, "chain", harness.STEPS)
            await asyncio.gather(*(one(path) for _ in range(size)))
        else:
            await one(installation.pipeline(folder, shape, size))

    def run(shape, size):
        asyncio.run_coroutine_threadsafe(workload(shape, size), loop).result()

    async with refloat.Client(running.url) as client:
        await asyncio.to_thread(harness.measure, run)


if __name__ == "__main__":
    start = installation.separate if os.environ.get("SEPARATE") else installation.embedded
    with harness.scratch() as folder, start(folder) as running:
        asyncio.run(main(folder, running))

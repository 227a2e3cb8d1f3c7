"""Checks that time and memory do not grow faster than the work does.

Each measurement has a new installation, and runs once.
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager
from statistics import median

import refloat
from benchmarks import harness, installation
from benchmarks.installation import REFLOAT, follow, pipeline
from refloat.bus.topology import Topology


@asynccontextmanager
async def installed(start=installation.separate):
    """Yields the folder, the processes and a client of a new installation that has been warmed up."""
    with harness.scratch() as folder, start(folder) as running:
        async with refloat.Client(running.url) as client:
            await timed(client, pipeline(folder, "fanout", 50))
            yield folder, running, client


async def timed(client, path):
    start = time.perf_counter()
    await follow(client, await client.submit(path))
    return time.perf_counter() - start


async def run_many(client, path, count):
    """Runs a pipeline `count` times, with SLOTS runs in progress at once."""

    async def run_some(share):
        for _ in range(share):
            await timed(client, path)

    await asyncio.gather(
        *(run_some(len(range(n, count, harness.SLOTS))) for n in range(harness.SLOTS))
    )


async def wait_for_successes(client, run_id, count):
    async with aclosing(client.events(run_id)) as events:
        async for event in events:
            if (count := count - isinstance(event, refloat.NodeSucceeded)) == 0:
                return


async def sizes():
    """Prints the time for each task in a run, and in a run ten times as large."""
    for shape, small in (("chain", 1000), ("wide", 1000), ("fanout", 10_000)):
        costs = []
        for size in (small, 10 * small):
            async with installed() as (folder, running, client):
                costs.append(1000 * await timed(client, pipeline(folder, shape, size)) / size)
                megabytes = {
                    name: round(harness.megabytes(pid)) for name, pid in running.pids.items()
                }
        print(
            f"{shape}: {costs[0]:.2f} ms a task at {small}, {costs[1]:.2f} at {size}: {costs[1] / costs[0]:.2f}x. Peak MB: {megabytes}"
        )


async def takeover():
    """Prints how a large fan-out delays small runs, and how soon a new scheduler continues it."""
    async with installed() as (folder, running, client):
        run_id = await client.submit(pipeline(folder, "fanout", 100_000))
        nearly_done = asyncio.create_task(wait_for_successes(client, run_id, 90_000))
        small = []
        while not (await asyncio.wait([nearly_done], timeout=10))[0]:
            small.append(await timed(client, pipeline(folder, "chain", 1)))
        print(
            f"a small run during the fan-out: ended after {median(small):.2f} s, at worst {max(small):.2f} s"
        )
        os.kill(running.pids["scheduler"], signal.SIGKILL)
        killed = time.perf_counter()
        await asyncio.sleep(0.2)
        status = await client._bus.nc.subscribe(Topology("refloat").status(run_id, "NodeSucceeded"))
        with installation.service("scheduler", folder, running.url) as pid:
            await status.next_msg(120)
            print(
                f"a new scheduler, after 90,000 tasks: working {time.perf_counter() - killed:.1f} s after the kill, in {harness.megabytes(pid):.0f} MB"
            )
            await status.unsubscribe()
            assert await follow(client, run_id) == 100_000


COLD_READ = """
import sys, time
from refloat import BlockingClient
start = time.perf_counter()
with BlockingClient() as client:
    {"summary": client.summary, "page": lambda run: client.nodes(run, offset=50_000)}[sys.argv[1]](sys.argv[2])
print(time.perf_counter() - start)
"""


def cold_reads(folder, url, run_id):
    """The median seconds of each way to look at a run, from a new process.

    A client's call counts from before it connects. A command counts with Python's start.
    """
    env = os.environ | {"REFLOAT_NATS_URL": url, "REFLOAT_HOME": str(folder)}

    def seconds(command):
        start = time.perf_counter()
        done = subprocess.run([*command, run_id], check=True, capture_output=True, env=env)
        return float(done.stdout) if COLD_READ in command else time.perf_counter() - start

    commands = {name: [sys.executable, "-c", COLD_READ, name] for name in ("summary", "page")}
    commands |= {name: [REFLOAT, name] for name in ("why", "get")}
    return ", ".join(
        f"{name} {median(seconds(command) for _ in range(3)):.2f} s"
        for name, command in commands.items()
    )


async def reading(tasks=100_000):
    """Prints how long it takes to look at a run of 100,000 tasks, near its end and after it."""
    for shape in ("loop", "nested loops"):
        async with installed() as (folder, running, client):
            small = await client.submit(pipeline(folder, "chain", 1))
            task = {"command": [harness.TASK]}
            inner = {"tasks": {"inner": {"for_each": "${{ range(100) }}", **task}}}
            size, each = (tasks, task) if shape == "loop" else (tasks // 100, inner)
            run_id = await client.submit(pipeline(folder, "fanout", size, each))
            await wait_for_successes(client, run_id, tasks * 9 // 10)
            for when, which in (("running", run_id), ("ended", run_id), ("one task", small)):
                times = await asyncio.to_thread(cold_reads, folder, running.url, which)
                print(f"{shape}, {when}: {times}")
                while not (await client.summary(run_id)).finished:
                    await asyncio.sleep(1)
            stream = f"KV_{Topology('refloat').snapshots_bucket}"
            state = (await client._bus.js.stream_info(stream)).state
            print(f"{shape}: a snapshot of {state.bytes / 1e6:.1f} MB, in {state.last_seq} writes")


def command_times(home, run_id):
    """Returns the median seconds of `up`, `list` and `get` in a home where nothing is running."""

    def seconds(*words):
        start = time.perf_counter()
        subprocess.run([REFLOAT, *words, f"--home={home}"], check=True, capture_output=True)
        return time.perf_counter() - start

    def start_up():
        start = time.perf_counter()
        with installation.embedded(home):
            return time.perf_counter() - start

    measures = {
        "up": start_up,
        "list": lambda: seconds("list"),
        "get": lambda: seconds("get", run_id),
    }
    return {name: median(measure() for _ in range(5)) for name, measure in measures.items()}


async def stored():
    """Prints how the commands slow down between 50 and 50,000 stored runs.

    Storing those runs is also the soak test, which shows whether memory grows. The commands then
    find nothing running, so their times include starting the NATS server.
    """
    with harness.scratch() as home:
        path, found = pipeline(home, "chain", 1), []
        for batches, count in ((1, 50), (5, 9_990)):
            with installation.embedded(home) as running:
                async with refloat.Client(running.url) as client:
                    for batch in range(batches):
                        await run_many(client, path, count)
                        megabytes = {
                            name: round(harness.megabytes(pid, "VmRSS"))
                            for name, pid in running.pids.items()
                        }
                        print(f"after {(batch + 1) * count} runs, MB: {megabytes}")
                    run_id = (await client.list(1))[0].run_id
                    warm = {
                        "Client.list": await median_seconds(client.list, 20),
                        "Client.get": await median_seconds(client.get, run_id),
                    }
            found.append(command_times(home, run_id) | warm)
    for name, few in found[0].items():
        print(
            f"{name}: {1000 * few:.1f} ms with 50 runs, {1000 * found[1][name]:.1f} with 50,000: {found[1][name] / few:.2f}x"
        )


async def median_seconds(call, *arguments):
    times = []
    for _ in range(21):
        start = time.perf_counter()
        await call(*arguments)
        times.append(time.perf_counter() - start)
    return median(times)


async def idle_share(running):
    """Measures for 30 seconds how much of a core the installation uses."""
    await asyncio.sleep(5)
    before = harness.cpu_seconds(*running.pids.values())
    await asyncio.sleep(30)
    return f"{(harness.cpu_seconds(*running.pids.values()) - before) / 30:.1%} of a core"


async def idle():
    for start in (installation.embedded, installation.separate):
        async with installed(start) as (_, running, _):
            print(f"idle, {start.__name__}: {await idle_share(running)}")


async def retries():
    """Prints how much 20,000 retries that wait for their backoff slow other runs down."""
    failing = {
        "command": ["/bin/false"],
        "retry": {"limit": 1, "backoff": "1h", "max_backoff": "1h"},
    }
    async with installed() as (folder, running, client):

        async def typical_seconds():
            shapes = (("chain", 100), ("fanout", 1000))
            return [
                median([await timed(client, pipeline(folder, *each)) for _ in range(5)])
                for each in shapes
            ]

        before, waiting = await typical_seconds(), 20_000
        async with aclosing(
            client.events(await client.submit(pipeline(folder, "fanout", waiting, failing)))
        ) as events:
            async for event in events:
                if (waiting := waiting - isinstance(event, refloat.FailureJudged)) == 0:
                    break
        share = await idle_share(running)
        chain, fanout = (
            now / then for now, then in zip(await typical_seconds(), before, strict=True)
        )
        print(
            f"with 20,000 retries waiting: a chain takes {chain:.2f}x, a fan-out {fanout:.2f}x; idle, {share}"
        )


MEASURES = (sizes, takeover, reading, stored, retries, idle)


def main(_rounds, names=()):
    sys.stdout.reconfigure(line_buffering=True)
    for measure in MEASURES:
        if not names or measure.__name__ in names:
            asyncio.run(measure())


if __name__ == "__main__":
    main(1, sys.argv[1:])

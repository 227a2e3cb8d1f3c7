"""What 1,000 schedules and 10,000 runs that wait for approval cost, and how late a firing is.

A firing's lateness is from its scheduled time until its run is in the journal.
"""

import asyncio
import statistics
import time
from datetime import UTC, datetime, timedelta

import refloat
from benchmarks import harness, installation

SCHEDULES = 1000
WAITING = 10_000
_IDLE_SECONDS = 60
_SETTLING_SECONDS = 20
_SERVICES = (*installation.SERVICES, "tuner", "triggers")
_TASK = f"tasks: {{t: {{command: [{harness.TASK}]}}}}"


async def for_each(count, work):
    numbers = iter(range(count))

    async def worker():
        for number in numbers:
            await work(number)

    await asyncio.gather(*(worker() for _ in range(16)))


def daily_at(moment):
    return f"{moment.minute} {moment.hour} * * *"


async def fill(client):
    """The schedules are daily, and spread over the half of the day that is furthest off."""
    first = datetime.now(UTC) + timedelta(hours=6)

    async def deploy(number):
        moment = first + timedelta(hours=12) * number / SCHEDULES
        await client.deploy(_TASK, name=f"daily-{number}", cron=daily_at(moment))

    await for_each(SCHEDULES, deploy)
    await for_each(
        WAITING, lambda _: client.submit("tasks: {ask: {approval: Go on, timeout: 30d}}")
    )
    while sum(each.approvals for each in await client.list()) < WAITING:
        await asyncio.sleep(2)


async def lateness(client, prefix, count):
    """The sorted seconds by which the runs of these pipelines were late, once there are `count`."""
    while True:
        await asyncio.sleep(5)
        runs = [r for r in await client.list(count + 100) if (r.pipeline or "").startswith(prefix)]
        if len(runs) >= count:
            return sorted((each.started_at - each.trigger.time).total_seconds() for each in runs)


def report(what, seconds):
    print(
        f"{what}: late by {statistics.median(seconds):.2f} s in the median, and {seconds[-1]:.2f} s at worst",
        flush=True,
    )


async def measure(name, running, rounds):
    async with refloat.Client(running.url) as client:
        await fill(client)
        await asyncio.sleep(_SETTLING_SECONDS)
        cpu, start = harness.cpu_seconds(*running.pids.values()), time.monotonic()
        await asyncio.sleep(_IDLE_SECONDS)
        share = (harness.cpu_seconds(*running.pids.values()) - cpu) / (time.monotonic() - start)
        memory = sum(harness.megabytes(pid, "VmRSS") for pid in running.pids.values())
        print(f"{name}: it idles at {share:.1%} of a core, with {memory:.0f} MB", flush=True)

        await client.deploy(f"triggers: [{{every: 1s, overlap: allow}}]\n{_TASK}", name="often")
        await asyncio.sleep(10 * rounds)
        await client.pause("often")
        report(f"{name}, one firing each second", await lateness(client, "often@", 10 * rounds - 2))
        for count in (50, SCHEDULES):
            moment = (datetime.now(UTC) + timedelta(seconds=65 + count / 40)).replace(second=0)

            async def move(number, count=count, moment=moment):
                source = f"description: {count}\n{_TASK}"
                await client.deploy(source, name=f"daily-{number}", cron=daily_at(moment))

            await for_each(count, move)
            await asyncio.sleep((moment - datetime.now(UTC)).total_seconds() + count / 50)
            seconds = await lateness(client, "daily-", count)
            report(f"{name}, {count:,} firings in the same second", seconds)
            for run in await client.list(count):
                await client.wait(run.run_id)
                await client.delete(run.run_id)


def main(rounds):
    with harness.scratch() as folder, installation.separate(folder, _SERVICES) as running:
        asyncio.run(measure("a process for each service", running, rounds))
    with harness.scratch() as folder, installation.embedded(folder) as running:
        asyncio.run(measure("refloat up", running, rounds))

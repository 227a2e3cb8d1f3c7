"""A schedule that fires all through the faults, and a pipeline that each of its runs triggers."""

import asyncio
import time
from collections import Counter
from datetime import timedelta

from refloat.common.model import utc_now
from tests.chaos.users import retry_until_answered

EVERY = 6
_NAP = "tasks: {nap: {sleep: 1}}"


class Schedules:
    """Its runs only sleep, so each depends on a timer, and none on an executor."""

    def __init__(self, client, losses):
        self._client, self._losses = client, losses
        self.runs = []

    async def deploy(self):
        await self._client.deploy(f"name: tock\ntriggers: [{{run: tick, overlap: allow}}]\n{_NAP}")
        trigger = f"{{every: {EVERY}, catch_up: 1d, overlap: allow}}"
        stored = await self._client.deploy(f"name: tick\ntriggers: [{trigger}]\n{_NAP}")
        self._first = stored.triggers[0].next_times[0]

    async def finish(self, seconds):
        """Waits for the schedule to catch up, pauses it, and returns what is wrong once all has ended."""
        deadline, until = time.monotonic() + seconds, utc_now()
        steps = range((until - self._first) // timedelta(seconds=EVERY) + 1)
        due = [self._first + timedelta(seconds=EVERY * step) for step in steps]
        while time.monotonic() < deadline and not await self._has_decided(due[-1]):
            await asyncio.sleep(1)
        await retry_until_answered(lambda: self._client.pause("tick"))
        while (problems := await self._problems(due)) and time.monotonic() < deadline:
            await asyncio.sleep(2)
        return problems

    async def _has_decided(self, last):
        firings = (await retry_until_answered(lambda: self._client.pipeline("tick"))).firings
        return any(each.time >= last and each.state != "starting" for each in firings)

    async def _problems(self, due):
        self.runs = [each for each in await retry_until_answered(self._client.list) if each.trigger]
        losses = self._losses
        if any(owner.startswith("_pipeline") for owner in losses.blobs):
            return [f"hung: {each.run_id}" for each in self.runs if not each.finished]
        ticks = [each for each in self.runs if each.pipeline == "tick@1"]
        times = Counter(each.trigger.time for each in ticks)
        sources = Counter(each.trigger.source for each in self.runs if each.pipeline == "tock@1")
        found = [
            f"fired: {when} has {times[when]} runs" for when in {*due, *times} if times[when] != 1
        ]
        for run in self.runs:
            if not run.finished or (run.state != "succeeded" and not losses.commits[run.run_id]):
                found.append(f"hung: {run.run_id} is {run.state}")
        for run in ticks:
            # The feed keeps a run's first ending, also if its journal then loses that.
            least = 0 if losses.commits[run.run_id] else 1
            # A run whose whole journal is lost is submitted again, as a new run that ends again.
            if not least <= sources[run.run_id] <= 1 + losses.journals[run.run_id]:
                found.append(f"fired: the end of {run.run_id} has {sources[run.run_id]} runs")
        return found

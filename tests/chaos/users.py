"""Users who keep submitting runs, and see each through to its end whatever happens to the bus."""

import asyncio
import itertools
import random
from contextlib import aclosing, suppress

from refloat import Refused, Run, Unreachable
from refloat.bus.connection import Malformed
from refloat.common import aio
from refloat.protocol.internal import DEAD_LETTER_ADVICE
from tests.chaos import workload

SEND_AGAIN = "Send the command again"
"""What the sender of a large command is told if its blob cannot be read for now."""
_MOST_LIVE = 20
_LOST_BLOB_RULES = ("dead-letter", "scheduler-fault")


async def retry_until_answered(call):
    """Repeats a call while the bus is unreachable or full. It must be safe to repeat."""
    while True:
        try:
            return await call()
        except (Unreachable, Refused) as error:
            if isinstance(error, Refused) and error.code != "full":
                raise
        await asyncio.sleep(0.5)


def _blames_a_lost_blob(run):
    if run.state == "rejected":  # It was lost before the compiler had read it.
        return all(problem.fix == DEAD_LETTER_ADVICE for problem in run.problems)
    return run.cause and run.cause.rule in _LOST_BLOB_RULES


class Users:
    """A user does again only what `losses` has undone. Anything else that goes missing is a fault."""

    def __init__(self, client, folder, losses):
        self._client, self._folder, self._losses = client, folder, losses
        self.following = {}
        """For each run's id, the task that ends when the run has."""
        self.live = set()
        """The runs that have been accepted and have not ended."""
        self._kinds, self._submissions = {}, {}
        (folder / workload.BUNDLED).write_text("1")

    async def keep_submitting(self, seed):
        rng = random.Random(seed)
        for number, kind in enumerate(itertools.cycle(workload.KINDS)):
            run_id = f"{kind.__name__}-{number}"
            self._kinds[run_id] = kind, number
            self._follow(run_id)
            await asyncio.sleep(rng.uniform(0, 2))
            while len(self.unfinished()) >= _MOST_LIVE:
                await asyncio.sleep(0.2)

    def unfinished(self):
        return [run_id for run_id, task in self.following.items() if not task.done()]

    def look_again(self):
        """Follows each run once more that had ended, because a later fault may have harmed it."""
        for run_id, task in self.following.items():
            if task.done() and not task.exception():
                self._follow(run_id)

    def _follow(self, run_id):
        self.following[run_id] = asyncio.create_task(self._follow_through_losses(run_id))

    async def _follow_through_losses(self, run_id):
        """Starts over whenever the run's journal loses commits, which may hold a cancel or a retry."""
        while True:
            cuts = self._losses.commits[run_id]
            task = asyncio.create_task(self._see_through(run_id))
            try:
                while not task.done() and cuts == self._losses.commits[run_id]:
                    await asyncio.wait([task], timeout=1)
            finally:
                await aio.cancel_and_wait(task)
            if cuts != self._losses.commits[run_id]:
                continue
            self.live.discard(run_id)
            if run_id in self._losses.blobs and isinstance(task.exception(), Malformed | Refused):
                return await self._listed_end(run_id)
            return task.result()

    async def _listed_end(self, run_id):
        """A journal that has lost a blob cannot be read, but its run must still be seen to end."""
        while True:
            for listed in await retry_until_answered(self._client.list):
                if listed.run_id == run_id and listed.finished:
                    return Run(**dict(listed))
            await asyncio.sleep(3)

    async def _submit(self, run_id, source):
        path = self._folder / f"{run_id}.yaml"
        path.write_text(source)
        while True:
            try:
                return await retry_until_answered(lambda: self._client.submit(path, run_id=run_id))
            except Refused as error:
                may_pass = SEND_AGAIN in error.message or run_id in self._losses.blobs
                # A journal that cannot be read shows that an earlier try was accepted.
                if not may_pass or "the journal of run" in error.message:
                    raise

    async def _approve(self, run_id, number):
        async with aclosing(self._client.events(run_id)) as events:
            async for event in events:
                if event.type == "GateReached":
                    break
        with suppress(Refused):  # An earlier try has taken effect.
            await self._client.approve(run_id, "ask", {"n": number})

    async def _see_through(self, run_id):
        client, (kind, number) = self._client, self._kinds[run_id]
        source, expected = workload.pipeline(kind, number)
        if self._submissions.get(run_id) != (wiped := self._losses.journals[run_id]):
            await self._submit(run_id, source)
            self._submissions[run_id] = wiped
            self.live.add(run_id)
            if kind is workload.cancelled:
                await asyncio.sleep(number % 3)
        if kind is workload.cancelled:
            with suppress(Refused):  # An earlier try has taken effect.
                await retry_until_answered(lambda: client.cancel(run_id))
        if kind is workload.approved:
            await retry_until_answered(lambda: self._approve(run_id, number))
        run = await retry_until_answered(lambda: client.wait(run_id))
        if kind is workload.resumed and run.state == "failed":
            with suppress(Refused):
                await retry_until_answered(lambda: client.retry(run_id, if_epoch=1))
            run = await retry_until_answered(lambda: client.wait(run_id))
        if not (run_id in self._losses.blobs and _blames_a_lost_blob(run)):
            state = "cancelled" if expected is None else "succeeded"
            assert (run.state, run.outputs.get("n")) == (state, expected), (run, run.cause)
        return run

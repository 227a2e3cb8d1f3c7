"""Keeps a `RunQueue` for each run whose attempts this executor takes."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Final

from nats.aio.msg import Msg

from refloat.bus.connection import BUS_ERRORS, Bus
from refloat.bus.queues import count_by_run
from refloat.common import aio, telemetry
from refloat.plan.model import BackendName
from refloat_executor.attempts.run_queue import RunQueue, Takeover
from refloat_executor.slots import Need, Slots

_POLL_INTERVAL: Final = 1
_TAKEOVER_SECONDS: Final = 3
"""The longest that new attempts wait at the start. It is less than the queues' ack wait."""


class Intake:
    """An embedded executor is told which runs to take. Any other calls `take_every_run`."""

    def __init__(
        self,
        bus: Bus,
        backend: BackendName,
        slots: Slots,
        handle: Callable[[Msg, Need], None],
        *,
        embedded: bool,
    ) -> None:
        self.runs: dict[str, RunQueue] = {}
        self._bus, self._backend, self._slots, self._handle = bus, backend, slots, handle
        self._embedded = embedded
        self._seen: set[str] = set()
        """The runs that have had a message since the poll before the last."""
        self._is_stopped = False

    def take(self, backlogs: Mapping[str, int], takeover: Takeover | None = None) -> None:
        """Start taking these runs' attempts. Each has the number that are known to be queued."""
        with self._slots.together():
            for run_id, backlog in backlogs.items():
                if run_id not in self.runs and not self._is_stopped:
                    queue = self._bus.topology.attempts(self._backend, run_id)
                    self.runs[run_id] = RunQueue(
                        self._bus,
                        queue,
                        self._slots,
                        self._handle,
                        backlog,
                        afresh=self._embedded,
                        takeover=takeover,
                    )

    async def release(self, run_id: str) -> None:
        """Stop taking a run's attempts. A consumer that executors share is left to expire."""
        if run := self.runs.pop(run_id, None):
            await run.stop()
            if self._embedded:
                await run.delete_consumer()

    async def stop(self) -> None:
        """Take no more messages. The consumers stay, for the acks of those that were taken."""
        self._is_stopped = True
        await asyncio.gather(*(run.stop() for run in self.runs.values()))

    async def take_every_run(self) -> None:
        """Take each run that has attempts in the stream, for as long as it has, until cancelled.

        A plain subscription tells of a new run at once. It can miss one, so it also polls.
        """
        every_run = self._bus.topology.attempts(self._backend)
        with suppress(*BUS_ERRORS):
            await self._take_over(await count_by_run(self._bus.js, every_run))
        subscription = await self._bus.nc.subscribe(every_run.subject, cb=self._notice)
        try:
            while True:
                with suppress(*BUS_ERRORS):
                    counts = await count_by_run(self._bus.js, every_run)
                    self.take(counts)
                    self._update_gauges(counts)
                    idle = self.runs.keys() - counts.keys() - self._seen
                    self._seen = set(counts)
                    await asyncio.gather(*map(self.release, idle))
                await asyncio.sleep(_POLL_INTERVAL)
        finally:
            with suppress(*BUS_ERRORS):
                await subscription.unsubscribe()

    async def _take_over(self, backlogs: Mapping[str, int]) -> None:
        """Grant no slot until the attempts that an earlier executor left running have theirs."""
        takeover = Takeover(time.monotonic() + _TAKEOVER_SECONDS)
        with self._slots.together():
            self.take(backlogs, takeover)
            for run in list(self.runs.values()):
                if (left := takeover.deadline - time.monotonic()) > 0:
                    await aio.wait_for_event(run.has_taken_over, left)

    async def _notice(self, message: Msg) -> None:
        run_id = message.subject.rpartition(".")[2]
        self._seen.add(run_id)
        if run_id not in self.runs:
            self.take({run_id: 1})

    def _update_gauges(self, counts: Mapping[str, int]) -> None:
        """No consumer can say how many attempts wait, because a run has none before its turn."""
        if metrics := telemetry.metrics:
            waiting = sum(run.waiting_of(counts.get(name, 0)) for name, run in self.runs.items())
            for state, count in (("waiting", waiting), ("held", sum(counts.values()) - waiting)):
                metrics.queue_messages.labels(self._backend, state).set(count)

"""Consumes the reports of one partition, and hands them to each run's writer.

One run's reports are handled in order, by one asyncio task. Those that arrive during a commit form
the next batch. Different runs have different tasks, so a slow commit does not hold up the others.
"""

import asyncio
from contextlib import suppress
from typing import Final

import structlog
from nats.aio.msg import Msg

from refloat.bus.connection import BUS_ERRORS, Bus, nak
from refloat.bus.consumer import Consumer
from refloat.common import aio
from refloat.service.delivery import bind_log_context
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.writer import RunWriter

_MAX_UNACKED: Final = 1024
"""The most reports that one partition holds in memory."""
_BATCH_DELAY: Final = 0.025
"""While the executors have enough of a run's work queued, its reports gather for this many seconds.
A commit costs about the same however many reports it covers.
"""

log = structlog.get_logger()


class Partition:
    def __init__(self, bus: Bus, outbox: Outbox, number: int) -> None:
        self._bus, self._outbox = bus, outbox
        self._writers: dict[str, RunWriter] = {}
        self._inboxes: dict[str, list[Msg]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._held = 0
        queue = bus.topology.reports(number)
        self._consumer = Consumer(bus, queue, self._receive, lambda: _MAX_UNACKED - self._held)

    async def start(self) -> None:
        await self._consumer.start()

    async def stop(self) -> None:
        """Finish the reports in hand, so that the next owner need not wait for their redelivery."""
        await self._consumer.stop()
        if self._tasks:
            _, unfinished = await asyncio.wait(self._tasks, timeout=3)
            await aio.cancel_and_wait(*unfinished)

    def _receive(self, message: Msg) -> None:
        run_id = message.subject.rpartition(".")[2]
        self._held += 1
        if run_id not in self._inboxes:
            task = asyncio.create_task(self._drain_inbox(run_id))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._inboxes.setdefault(run_id, []).append(message)

    async def _drain_inbox(self, run_id: str) -> None:
        bind_log_context(run_id)
        writer = self._writers.pop(run_id, None) or RunWriter(self._bus, self._outbox, run_id)
        while batch := self._inboxes[run_id]:
            self._inboxes[run_id] = []
            await self._process(writer, batch)
            self._held -= len(batch)
            self._consumer.wake()
            if writer.has_backlog:
                await asyncio.sleep(_BATCH_DELAY)
        del self._inboxes[run_id]
        if writer.expects_more:
            self._writers[run_id] = writer

    async def _process(self, writer: RunWriter, batch: list[Msg]) -> None:
        """Commit a batch. After a failure its reports are nakked, and so delivered again later."""
        try:
            await writer.process(batch)
        except BUS_ERRORS as error:
            log.warning("commit failed", error=repr(error))
            for message in batch:
                await nak(message, 0.25)
        except Exception as error:
            unacked = [message for message in batch if not message.is_acked]
            if len(batch) > 1:  # Try each alone, so that only the faulty input is held up.
                for message in unacked:
                    await self._process(writer, [message])
                return
            log.exception("the scheduler failed on an input")
            with suppress(*BUS_ERRORS):
                if unacked and not await writer.refuse_after_error(batch[0], error):
                    await nak(batch[0], 10)

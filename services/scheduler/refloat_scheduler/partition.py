"""One partition's reports: each run's in batches and in order, different runs side by side."""

import asyncio
from contextlib import suppress
from typing import Final

import structlog
from nats.aio.msg import Msg

from refloat.bus.connection import BUS_ERRORS, Bus, nak
from refloat.bus.consumer import Consumer
from refloat.common import aio
from refloat.service.base import bind_log_context
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.writer import RunWriter

_HELD: Final = 1024
_LINGER: Final = 0.025
"""For reports to gather, since a commit costs much the same however many it has."""

log = structlog.get_logger()


class Partition:
    def __init__(self, bus: Bus, outbox: Outbox, number: int) -> None:
        self._bus, self._outbox = bus, outbox
        self._writers: dict[str, RunWriter] = {}
        self._inboxes: dict[str, list[Msg]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._held = 0
        queue = bus.topology.reports(number)
        self._puller = Consumer(bus, queue, self._receive, lambda: _HELD - self._held)

    async def start(self) -> None:
        await self._puller.start()

    async def stop(self) -> None:
        """Finish what is held, so that the next owner need not wait for it to be redelivered."""
        await self._puller.stop()
        if self._tasks:
            _, unfinished = await asyncio.wait(self._tasks, timeout=3)
            await aio.cancel_and_wait(*unfinished)

    def _receive(self, message: Msg) -> None:
        run_id = message.subject.rpartition(".")[2]
        self._held += 1
        if run_id not in self._inboxes:
            task = asyncio.create_task(self._work_through(run_id))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._inboxes.setdefault(run_id, []).append(message)

    async def _work_through(self, run_id: str) -> None:
        bind_log_context(run_id)
        writer = self._writers.pop(run_id, None) or RunWriter(self._bus, self._outbox, run_id)
        while batch := self._inboxes[run_id]:
            self._inboxes[run_id] = []
            await self._process(writer, batch)
            self._held -= len(batch)
            self._puller.wake()
            if writer.has_backlog:
                await asyncio.sleep(_LINGER)
        del self._inboxes[run_id]
        if writer.worth_keeping:
            self._writers[run_id] = writer

    async def _process(self, writer: RunWriter, batch: list[Msg]) -> None:
        try:
            await writer.process(batch)
        except BUS_ERRORS as error:
            log.warning("commit failed", error=repr(error))
            for message in batch:
                await nak(message, 0.25)
        except Exception as error:
            unacked = [message for message in batch if not message.is_acked]
            if len(batch) > 1:  # So that only the one at fault is held up.
                for message in unacked:
                    await self._process(writer, [message])
                return
            log.exception("the scheduler failed on an input")
            with suppress(*BUS_ERRORS):
                if unacked and not await writer.give_up(batch[0], error):
                    await nak(batch[0], 10)

"""Consumes the reports of one partition, and hands them to each run's writer.

One run's reports are handled in order, by one asyncio task. Those that arrive during a commit form
the next batch. Different runs have different tasks, so a slow commit does not hold up the others.
"""

import asyncio
import time
from contextlib import suppress
from typing import Final

import structlog
from nats.aio.msg import Msg

from refloat.bus.connection import BUS_ERRORS, Bus, Malformed, nak
from refloat.bus.consumer import Consumer
from refloat.bus.storage_limit import is_full, is_out_of_storage
from refloat.common import aio
from refloat.common.supervision import supervise
from refloat.protocol.internal import ReconcileRequested
from refloat.service.delivery import bind_log_context
from refloat.service.held_messages import HeldMessages
from refloat_scheduler.giving_up import give_up_on
from refloat_scheduler.outbox import Outbox
from refloat_scheduler.writer import RunWriter

_MAX_UNACKED: Final = 1024
"""The most reports that one partition holds in memory."""
_BATCH_DELAY: Final = 0.025
"""While the executors have enough of a run's work queued, its reports gather for this many seconds.
A commit costs about the same however many reports it covers.
"""
_DELAY_AFTER_FAILURE: Final = 1
_IDLE_CHECK_INTERVAL: Final = 1.5
RECONCILE_AFTER = 5.0
"""A run is first reconciled when it has had no input for this many seconds."""
_IDLE_TIMEOUT: Final = 900
"""A run with no input for this long leaves memory. Its next input replays the journal."""
_DORMANT_TIMEOUT: Final = 3
"""The same for a small run that waits only for a person, a time or a pool."""

log = structlog.get_logger()


class Partition:
    def __init__(self, bus: Bus, outbox: Outbox, number: int) -> None:
        self._bus, self._outbox = bus, outbox
        self._busy: dict[str, RunWriter] = {}
        self._idle: dict[str, RunWriter] = {}
        """The writers of unfinished runs that have no input at present."""
        self._is_full = False
        self._tasks: set[asyncio.Task[None]] = set()
        queue = bus.topology.reports(number)
        self._held = HeldMessages(queue)
        self._consumer = Consumer(bus, queue, self._receive, lambda: _MAX_UNACKED - len(self._held))

    async def start(self) -> None:
        await self._consumer.start()
        self._held.start()
        self._watching = supervise("a partition's check for idle runs", self._watch_idle_runs)

    async def stop(self) -> None:
        """Finish the reports in hand, so that the next owner need not wait for their redelivery."""
        await self._consumer.stop()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=3)
        await aio.cancel_and_wait(self._watching, *self._tasks)
        await self._held.stop()

    def _receive(self, message: Msg) -> None:
        # A second delivery must not reach the inbox. The first one's ack counts for both, so the
        # writer could stop settling for a cancel that is no longer queued.
        if not self._held.add(message):
            return
        run_id = message.subject.rpartition(".")[2]
        if run_id not in self._busy:
            writer = self._idle.pop(run_id, None)
            self._busy[run_id] = writer or RunWriter(self._bus, self._outbox, run_id)
            task = asyncio.create_task(self._drain_inbox(run_id))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._busy[run_id].inbox.append(message)

    async def _drain_inbox(self, run_id: str) -> None:
        bind_log_context(run_id)
        writer = self._busy[run_id]
        while batch := writer.inbox:
            writer.inbox = []
            await self._process(writer, batch)
            for message in batch:
                self._held.remove(message)
            self._consumer.wake()
            if writer.has_backlog:
                await asyncio.sleep(_BATCH_DELAY)
        del self._busy[run_id]
        if writer.expects_more:
            self._idle[run_id] = writer

    async def _watch_idle_runs(self) -> None:
        """Have quiet runs reconciled, ever less often, and in the end drop them from memory."""
        now = time.monotonic()
        while True:
            await asyncio.sleep(_IDLE_CHECK_INTERVAL)
            before, now = now, time.monotonic()
            for run_id, writer in list(self._idle.items()):
                times = (writer.active_at + RECONCILE_AFTER * 3**step for step in range(5))
                kept = _DORMANT_TIMEOUT if writer.can_be_forgotten else _IDLE_TIMEOUT
                if now - writer.active_at > kept:
                    self._idle.pop(run_id, None)
                elif any(before < due <= now for due in times):
                    with suppress(*BUS_ERRORS):
                        await self._bus.report(ReconcileRequested(run_id=run_id))

    async def _process(self, writer: RunWriter, batch: list[Msg]) -> None:
        """Commit a batch. After a failure its reports are nakked, and so delivered again later."""
        try:
            # Each try replays the journal, so while the server is full a small write goes first.
            self._is_full = self._is_full and await is_full(self._bus)
            if self._is_full:
                for message in batch:
                    await nak(message, _DELAY_AFTER_FAILURE)
                return
            await writer.process(batch)
        except BUS_ERRORS as error:
            self._is_full = is_out_of_storage(error)
            if self._is_full:
                self._outbox.refused_at = time.monotonic()
            log.warning("commit failed", error=repr(error))
            for message in batch:
                await nak(message, _DELAY_AFTER_FAILURE if self._is_full else 0.25)
        except Exception as error:
            unacked = [message for message in batch if not message.is_acked]
            if len(batch) > 1:  # Try each alone, so that only the faulty input is held up.
                for message in unacked:
                    await self._process(writer, [message])
                return
            is_bug = not isinstance(error, Malformed)
            log.error("the scheduler failed on an input", error=repr(error), exc_info=is_bug)
            try:
                if unacked and await give_up_on(
                    self._bus, self._outbox, batch[0], await writer.read(batch[0]), error
                ):
                    return
            except Exception as second:  # The run's other inputs must still be handled.
                log.error("the scheduler could not give up on an input", error=repr(second))
            for message in unacked:
                await nak(message, _DELAY_AFTER_FAILURE)
